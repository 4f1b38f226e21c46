"""Repairs for a value that an object computes once and keeps, though the weights behind it change."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from workbench.findings.context import Context
from workbench.findings.repair import Repair
from workbench.findings.shared.carry.carry import BackwardFinding, Carry
from workbench.findings.shared.carry.effects import without_retain_graph
from workbench.findings.words import named, quoted_or
from workbench.source import blocks, rewrite, usage, variables
from workbench.source.assignments import assignments, unpacks
from workbench.source.code import Code, Function
from workbench.source.edits import Replacement
from workbench.source.program import SourceLocation


class SetInConstructor(NamedTuple):
    code: Code
    constructor: Function
    statement: ast.Assign
    attribute: str


def without_cache(context: Context, finding: BackwardFinding) -> Iterator[Repair]:
    """A value that is computed on first use and then kept is computed each time."""
    carry = finding.carry
    assert carry is not None
    for location in reversed(context.program.locations(context.trace.site_of(carry.producer))):
        if uncached := _without_none_check(location) or _without_cached_property(location):
            title = f"Compute {quoted_or(carry.name, 'the value')} each time instead of keeping it."
            yield Repair(title, "The gradients are those of the current weights.", [uncached], keeps_gradients=False)
            return


def _without_none_check(location: SourceLocation) -> Replacement | None:
    code, statement = location.code, location.statement
    check = code.parent[statement]
    if not isinstance(check, ast.If) or check.body != [statement] or check.orelse:
        return None
    tests = {f"{ast.unparse(assignment.target)} is None" for assignment in assignments(statement)}
    return rewrite.replace(code, check, code.text(statement)) if ast.unparse(check.test) in tests else None


def _without_cached_property(location: SourceLocation) -> Replacement | None:
    for decorator in getattr(location.scope, "decorator_list", ()):
        if variables.last_word(decorator) == "cached_property":
            return rewrite.replace(location.code, decorator, "property")
    return None


def set_in_constructors(context: Context, carry: Carry) -> list[SetInConstructor]:
    """Return the `self.x = ...` of each carried attribute, or nothing unless that is its only assignment."""
    found = []
    for holders in carry.holders:
        attributes = {holder.steps[-1][0].removeprefix(".") for holder in holders if holder.steps}
        setting = [
            SetInConstructor(code, scope, statement, target.attr)
            for code in context.program.codes()
            for statement in code.statements
            if isinstance(statement, ast.Assign) and isinstance(scope := code.scope(statement), Function)
            for target, _, _ in assignments(statement)
            if isinstance(target, ast.Attribute) and target.attr in attributes
            if context.program.reachable.may_have_run(code, statement)
        ]
        if len(setting) != 1 or setting[0].constructor.name != "__init__" or unpacks(setting[0].statement):
            return []
        found += setting
    return list(dict.fromkeys(found))


def as_property(context: Context, finding: BackwardFinding) -> Iterator[Repair]:
    """An attribute that the constructor computes from other attributes becomes a property."""
    assert finding.carry is not None
    found = set_in_constructors(context, finding.carry)
    replacements = []
    for code, constructor, statement, attribute in found:
        self, *parameters = [part.arg for part in ast.walk(constructor.args) if isinstance(part, ast.arg)]
        used = {path.partition(".")[0] for path in usage.uses(statement.value)}
        needs_locals = not used.isdisjoint({*parameters, *variables.binds(constructor)})
        makes_its_own_weight = "requires_grad" in ast.unparse(statement) or variables.calls(statement, "Parameter")
        if needs_locals or makes_its_own_weight or self not in used or statement not in constructor.body:
            return
        level = blocks.indentation_step(code, constructor)
        value = code.text(statement.value)
        body = [f"return {ast.unparse(statement.value)}" if "\n" in value else f"return {value}"]
        lines = ["", "@property", f"def {attribute}({self}):", *(level + line for line in body)]
        replacements += [*blocks.remove(code, [statement]), blocks.insert_after(code, constructor, lines)]
    title = f"Compute {named([f'self.{each.attribute}' for each in found])} each time that it is used, as a property."
    repair = Repair(title, "The gradients are those of the current weights.", replacements, keeps_gradients=False)
    if found:
        yield without_retain_graph(context, finding, repair)
