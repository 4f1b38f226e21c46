"""Finds the step that would have followed a failed backward. It never ran, so it is read from the source."""

import ast
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from workbench.analysis.events import Event
from workbench.findings.context import Context
from workbench.source import usage, variables
from workbench.source.containers import as_python
from workbench.source.program import SourceLocation
from workbench.source.torch_calls import BACKWARD_METHODS, runs_backward
from workbench.trace.records import GLOBAL, NamedOptimizer


class NextStep(NamedTuple):
    optimizer: str
    """The expression for it in the user's line."""
    weights: frozenset[int]
    depth: int
    """That of the frame in which the line stands."""
    before: list[ast.stmt]
    """The statements between the failed backward and this step."""

    @property
    def has_further_backwards(self) -> bool:
        return any(runs_backward(statement) for statement in self.before)


def next_steps(context: Context, backward: Event) -> list[NextStep]:
    """Return the first steps after a failed backward, if their optimizers were seen at the failure."""
    seen = context.run.optimizers_at(backward.time)
    for location in reversed(context.program.locations(backward.site)):
        if steps := _steps_after(location, seen):
            return steps
    return []


def _steps_after(location: SourceLocation, seen: Sequence[NamedOptimizer]) -> list[NextStep]:
    """Return the first step that follows a location, and the others up to the next backward."""
    code = location.code
    candidates = usage.mentions_after(code, location.statement, "step") if seen else ()
    first = next((statement for statement in candidates if _steps_in(location, statement, seen, [])), None)
    if first is None:
        return []
    following = usage.statements_after(code, location.statement)
    steps: list[NextStep] = []
    for position in range(following.index(first), len(following)):
        statement = following[position]
        if steps and runs_backward(statement):
            break
        steps += _steps_in(location, statement, seen, following[:position])
    return steps


def _steps_in(
    location: SourceLocation, statement: ast.stmt, seen: Sequence[NamedOptimizer], before: list[ast.stmt]
) -> list[NextStep]:
    return [step for call in variables.calls(statement, "step") for step in _resolve(location, call, seen, before)]


def zeroed_unused(context: Context, backward: Event) -> set[int]:
    """Return the weights whose gradients are zeroed after a failed backward, before their step or another backward."""
    seen = context.run.optimizers_at(backward.time)
    location = context.program.location(backward.site)
    if location is None:
        return set()
    stepped: set[int] = set()
    zeroed: set[int] = set()
    for statement in usage.mentions_after(location.code, location.statement, "step", "zero_grad", *BACKWARD_METHODS):
        if runs_backward(statement):
            break
        for call in variables.calls(statement, "step"):
            stepped.update(_weights_of(location, call, seen))
        if isinstance(statement, ast.Expr):  # one under a condition may not run
            for call in variables.calls(statement, "zero_grad"):
                zeroed.update(_weights_of(location, call, seen) - stepped)
    return zeroed


def _weights_of(location: SourceLocation, call: ast.Call, seen: Sequence[NamedOptimizer]) -> set[int]:
    return {weight for optimizer in _resolve(location, call, seen, []) for weight in optimizer.weights}


def _resolve(
    location: SourceLocation, call: ast.Call, seen: Sequence[NamedOptimizer], before: list[ast.stmt]
) -> list[NextStep]:
    """The optimizer is what `step` is called on or, with a GradScaler, what it is given."""
    visible = [named for named in seen if named.holder.depth in (GLOBAL, location.depth)]
    for expression in [getattr(call.func, "value", call.func), *call.args[:1]]:
        matching = [named for named in visible if as_python(named.holder.name) == ast.unparse(expression)]
        if matching:
            innermost = max(matching, key=lambda named: named.holder.depth)
            return [NextStep(location.code.text(expression), frozenset(innermost.weights), location.depth, before)]
    return []


def is_zeroed_between(context: Context, earlier: int, later: int) -> bool:
    """Return whether the source has a `zero_grad` between two sites, or on the way into the later one."""
    siblings = context.program.siblings(earlier, later)
    if siblings is None or not siblings.are_in_order:
        return False
    code = siblings.code
    clearing = code.mentioning(siblings.first, ["zero_grad"], skip=1)
    statements = list(takewhile(lambda each: code.position(each) <= code.position(siblings.second), clearing))
    shared_scopes = {location.scope for location in context.program.locations(earlier)}
    for location in context.program.locations(later):
        if location.scope not in shared_scopes:
            statements += usage.statements_before(location.code, location.statement)
    return any(variables.calls(statement, "zero_grad") for statement in statements)
