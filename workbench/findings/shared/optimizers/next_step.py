"""Finds the step that would have followed a failed backward. It never ran, so it is read from the source."""

import ast
from typing import NamedTuple

from workbench.analysis.events import Event
from workbench.findings.context import Context
from workbench.source import usage, variables
from workbench.source.containers import as_python
from workbench.source.program import SourceLocation
from workbench.source.torch_calls import runs_backward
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
    seen = [named for named in context.run.notes.optimizers if named.backward == backward.time]
    for location in reversed(context.program.locations(backward.site)):
        steps: list[NextStep] = []
        following = usage.statements_after(location.code, location.statement)
        for position, statement in enumerate(following):
            if steps and runs_backward(statement):
                break
            for call in variables.calls(statement, "step"):
                steps += _resolve(location, call, seen, following[:position])
        if steps:
            return steps
    return []


def zeroed_unused(context: Context, backward: Event) -> set[int]:
    """Return the weights whose gradients are zeroed after a failed backward, before their step or another backward."""
    seen = [named for named in context.run.notes.optimizers if named.backward == backward.time]
    location = context.program.location(backward.site)
    if location is None:
        return set()
    stepped: set[int] = set()
    zeroed: set[int] = set()
    for statement in usage.statements_after(location.code, location.statement):
        if runs_backward(statement):
            break
        for call in variables.calls(statement, "step"):
            stepped.update(_weights_of(location, call, seen))
        if isinstance(statement, ast.Expr):  # one under a condition may not run
            for call in variables.calls(statement, "zero_grad"):
                zeroed.update(_weights_of(location, call, seen) - stepped)
    return zeroed


def _weights_of(location: SourceLocation, call: ast.Call, seen: list[NamedOptimizer]) -> set[int]:
    return {weight for optimizer in _resolve(location, call, seen, []) for weight in optimizer.weights}


def _resolve(
    location: SourceLocation, call: ast.Call, seen: list[NamedOptimizer], before: list[ast.stmt]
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
    statements = [*siblings.between, siblings.second]
    shared_scopes = {location.scope for location in context.program.locations(earlier)}
    for location in context.program.locations(later):
        if location.scope not in shared_scopes:
            statements += usage.statements_before(location.code, location.statement)
    return any(variables.calls(statement, "zero_grad") for statement in statements)
