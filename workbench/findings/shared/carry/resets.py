"""Repairs that start a total or a collection afresh once its backward is over."""

import ast
import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from workbench.findings.context import Context
from workbench.findings.repair import Repair
from workbench.findings.shared.carry.carry import BackwardFinding, Carry
from workbench.findings.shared.carry.effects import without_retain_graph
from workbench.findings.words import quoted
from workbench.source import blocks, variables
from workbench.source.assignments import assignments, is_initial_value
from workbench.source.code import Code
from workbench.source.containers import whole_of
from workbench.source.edits import Replacement
from workbench.source.program import SourceLocation
from workbench.trace.records import GLOBAL


class _Start(NamedTuple):
    """A statement that sets something to zero, or makes it empty."""

    code: Code
    statement: ast.Assign
    word: str
    value: str


class _Reset(NamedTuple):
    name: str
    replacements: list[Replacement]


def reset(context: Context, finding: BackwardFinding) -> Iterator[Repair]:
    carry = finding.carry
    assert carry is not None
    target = _accumulator(context, carry)
    if target is None:
        return
    loop = context.program.loop_location(carry.loop)
    starts = _starts(context, carry, variables.last_word(target), loop)
    if not starts:
        return
    if loop and _is_variable_of(loop, target, starts[0]) and _runs_backward_each_time(context, finding, loop.node):
        found: _Reset | None = _at_top_of_loop(loop, starts)
    else:
        found = _after_backward(context, finding, starts)
    if found:
        repair = Repair(
            f"Start {quoted(found.name)} afresh for each backward.",
            "Each backward then sees only its own iteration's losses.",
            found.replacements,
            keeps_gradients=False,
            choose_if="the old entries are done with",
        )
        yield without_retain_graph(context, finding, repair)


def _accumulator(context: Context, carry: Carry) -> ast.expr | None:
    """Return what is added to."""
    if carry.store:
        return carry.store.assignment.target
    reader = context.program.location(carry.read.site)
    return next((assignment.target for assignment in assignments(reader.statement)), None) if reader else None


def _is_variable_of(loop: SourceLocation, target: ast.expr, start: _Start) -> bool:
    """Return whether an assignment in the loop would set that same variable, rather than make a local one."""
    home = start.code.scope(start.statement)
    are_both_top_level = isinstance(home, ast.Module) and isinstance(loop.scope, ast.Module)
    return isinstance(target, ast.Name) and (home is loop.scope or are_both_top_level)


def _at_top_of_loop(loop: SourceLocation, starts: list[_Start]) -> _Reset:
    lines = [f"{start.word} = {start.value}" for start in starts]
    replacements = [blocks.insert_before(loop.code, loop.node.body[0], lines)]
    words = {start.word for start in starts}
    for old in dict.fromkeys(start.statement for start in starts if start.code is loop.code):
        if variables.binds(old) <= words and loop.code.scope(old) is loop.scope:
            with contextlib.suppress(blocks.CannotEdit):  # it does no harm where it is
                replacements += blocks.remove(loop.code, [old])
    return _Reset(starts[0].word, replacements)


def _after_backward(context: Context, finding: BackwardFinding, starts: list[_Start]) -> _Reset | None:
    assert finding.carry is not None
    holders = finding.carry.holders[0] if finding.carry.holders else ()
    own = starts[0]
    for location in reversed(context.program.locations(finding.backward.site)):
        for holder in holders:
            name, steps = whole_of(holder)
            is_local = holder.depth == location.depth or isinstance(location.scope, ast.Module)
            is_global = holder.depth == GLOBAL and holder.root not in variables.binds(location.scope)
            is_visible = holder.depth in (GLOBAL, location.depth) and (is_local or (is_global and bool(holder.steps)))
            if not is_visible or not re.search(rf"\b{re.escape(own.word)}$", name):
                continue
            owner = name.removesuffix(own.word)
            lines = [f"{owner}{start.word}.clear()" for start in starts] if steps else [f"{name} = {own.value}"]
            return _Reset(name, [blocks.insert_at_end_of_block(location, lines)])
    return None


def _runs_backward_each_time(context: Context, finding: BackwardFinding, loop: ast.stmt) -> bool:
    for location in context.program.locations(finding.backward.site):
        enclosing = list(location.code.enclosing(location.statement))
        if loop in enclosing:
            return not any(isinstance(outer, ast.If) for outer in enclosing[: enclosing.index(loop)])
    return False


def _starts(context: Context, carry: Carry, word: str, loop: SourceLocation | None) -> list[_Start]:
    """Return the start of the accumulator, and of the lists that run parallel to it, as rewards do to log-probabilities."""
    codes = context.program.codes()
    for code in [loop.code, *codes] if loop else codes:
        starts = list(_starts_in(code))
        own = next((start for start in starts if start.word == word), None)
        if own is None:
            continue
        block = code.block(own.statement)
        lists = [start for start in starts if start.value == own.value == "[]" and start.statement in block]
        return [own, *(start for start in lists if start is not own and _goes_into_loss(context, carry, start.word))]
    return []


def _starts_in(code: Code) -> Iterator[_Start]:
    for statement in code.statements:
        if isinstance(statement, ast.Assign):
            for target, value, _ in assignments(statement):
                if is_initial_value(value):
                    yield _Start(code, statement, variables.last_word(target), code.text(value))


def _goes_into_loss(context: Context, carry: Carry, word: str) -> bool:
    """Return whether a list is read on the way to the backward. One that is only appended to there is a log."""
    reader = context.program.location(carry.read.site)
    if reader is None:
        return False
    region = reader.loops[-1] if reader.loops else reader.scope
    appended_to = {getattr(call.func, "value", None) for call in variables.calls(region, "append")}
    backward_line = max((call.lineno for call in variables.calls(region, "backward")), default=len(reader.code.lines))
    uses = [part for part in ast.walk(region) if isinstance(part, (ast.Name, ast.Attribute))]
    return any(
        variables.last_word(use) == word and use.lineno <= backward_line for use in uses if use not in appended_to
    )
