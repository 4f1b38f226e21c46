"""Finds the statements that have to run again for a value to come from the current weights.

The recorded graph says which operations are out of date, and their sites say in which statements those ran. The source adds
the statements that only pass a value on, such as `rows = []` and `rows.append(row)`, since these make no node.
"""

import ast
import re
from collections.abc import Iterable, Sequence
from itertools import dropwhile

from workbench.findings.context import Context
from workbench.source import usage, variables
from workbench.source.assignments import assignments
from workbench.source.code import Function
from workbench.source.remembering import remembered
from workbench.source.torch_calls import trains


def statements_that_made(context: Context, nodes: Iterable[int], candidates: Sequence[ast.stmt]) -> list[ast.stmt]:
    """Return those of the candidates in which, or in whose calls, one of the nodes was made."""
    sites = {context.trace.site_of(node) for node in nodes}
    running = {
        outer
        for site in sites
        for location in context.program.locations(site)
        for outer in location.code.enclosing(location.statement)
    }
    return [statement for statement in candidates if statement in running]


def with_their_flow(candidates: Sequence[ast.stmt], starts: list[ast.stmt], users: list[ast.stmt]) -> list[ast.stmt]:
    """Return the starts, and those of the candidates that take their results on to the users."""
    derived: list[ast.stmt] = []
    for statement in dropwhile(lambda statement: statement not in starts, candidates):
        passes_on = usage.touches(usage.defines(*derived), usage.uses(statement)) and usage.defines(statement)
        if statement in starts or (passes_on and not trains(statement)):
            derived.append(statement)

    needed: list[ast.stmt] = []
    for statement in reversed(derived):
        readers = [*needed, *users]
        if statement in starts or any(usage.reads_first(readers, path) for path in usage.defines(statement)):
            needed.insert(0, statement)
    return needed


def with_first_values(candidates: Sequence[ast.stmt], needed: list[ast.stmt]) -> list[ast.stmt] | None:
    """Add the statements that start what the needed ones add to. Return None if such a start is not among them."""
    needed = list(needed)
    while path := next((path for path in sorted(usage.defines(*needed)) if usage.reads_first(needed, path)), None):
        first_use = next(statement for statement in needed if usage.reads_first([statement], path))
        above = candidates[: candidates.index(first_use)]
        earlier = [statement for statement in above if path in usage.defines(statement) and statement not in needed]
        if not earlier:
            return None
        needed = [statement for statement in candidates if statement in needed or statement is earlier[-1]]
    return needed


def can_move(context: Context, statement: ast.stmt) -> bool:
    """Return whether a statement only computes: it trains nothing, and makes no new weight."""
    if trains(statement) or not _training_sites(context).isdisjoint(context.program.sites_in(statement)):
        return False
    makes_a_leaf = variables.calls(statement, "Parameter") or "requires_grad" in ast.unparse(statement)
    holds_weights = not variables.binds(statement).isdisjoint(variables_with_weights(context))
    leaves_early = any(isinstance(part, ast.Return | ast.Yield) for part in ast.walk(statement))
    return not makes_a_leaf and not holds_weights and not leaves_early


@remembered
def _training_sites(context: Context) -> set[int]:
    steps = context.run.iterations.steps
    backwards = context.trace.backwards[context.trace.backwards["differentiable"] == 0]
    return {*steps["site"].tolist(), *backwards["site"].tolist()}


def can_repeat(context: Context, statement: ast.stmt) -> bool:
    """Return whether running a statement once more leaves nothing behind but its own results."""
    if variables.calls(statement, "next", "pop", "popleft") or isinstance(statement, ast.While):
        return False
    called = set()
    for site in sorted(context.program.sites_in(statement)):
        locations = context.program.locations(site)
        code_around = {outer for location in locations for outer in location.code.enclosing(statement)}
        called |= {location.scope for location in locations if location.scope not in code_around}
        called -= {location.scope for location in locations[:1]}
    return not any(isinstance(function, Function) and _accumulates(function) for function in called)


def _accumulates(function: Function) -> bool:
    """Return whether a function adds to something that outlives it, and that it does not start afresh."""
    statements = [part for part in ast.walk(function) if isinstance(part, ast.stmt)]
    fresh = {path for statement in statements for path in usage.replaces(statement)}
    for statement in statements:
        for target, _, adds in assignments(statement):
            adds_to_attribute = isinstance(statement, ast.AugAssign) and isinstance(target, ast.Attribute)
            appends = adds and isinstance(statement, ast.Expr | ast.AugAssign)
            if (appends or adds_to_attribute) and usage.path_of(target) not in fresh:
                return True
    return False


@remembered
def variables_with_weights(context: Context) -> frozenset[str]:
    """Return the variables that hold a model or a weight."""
    return frozenset(re.split(r"[.\[]", weight.name)[0] for weight in context.run.notes.weights) - {""}
