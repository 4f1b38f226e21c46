"""Finds the layers that a `forward` builds anew at every call, and then uses with their random weights."""

import ast
from collections.abc import Iterator

from workbench.analysis.events import backward_event, moment_event
from workbench.findings.context import Context
from workbench.findings.finding import cited
from workbench.findings.kinds.untrained.finding import Reason, Untrained
from workbench.findings.shared.learning.lines import Statement
from workbench.source import variables
from workbench.source.program import SourceLocation

_SIGNS_OF_A_FIXED_LAYER = {"weight", "load_state_dict", "requires_grad", "requires_grad_", "no_grad", "eval", "init"}


def rebuilt_layers(context: Context) -> Iterator[Untrained]:
    training = context.run.training
    if not training.optimizers_in_use:
        return
    for made in {context.trace.line_at(each.site): each for each in context.run.notes.rebuilt}.values():
        location = context.program.location(made.site)
        later = training.backwards["time"][training.backwards["time"] > made.time]
        inner_frames = context.trace.stack(made.site)[location.depth + 1 :] if location else []
        is_a_layer = any(frame.function.endswith(".__init__") for frame in inner_frames)
        if location is None or not is_a_layer or not len(later) or not _is_meant_to_learn(location):
            continue
        yield Untrained(
            time=int(later[0]),
            names=[_name(location)],
            backward=backward_event(context.trace, int(later[0])),
            origin=cited(context.trace, moment_event(made)),
            reason=Reason.REBUILT,
            optimizer=training.optimizers_in_use[0],
            statement=Statement(location.code, location.statement),
        )


def _is_meant_to_learn(location: SourceLocation) -> bool:
    """Return whether a `forward` builds the layer and leaves it as it comes. One that is given weights is a fixed filter."""
    is_in_forward = getattr(location.scope, "name", "") == "forward"
    return is_in_forward and _SIGNS_OF_A_FIXED_LAYER.isdisjoint(variables.words_in(location.scope))


def _name(location: SourceLocation) -> str:
    """Return the variable that the layer is assigned to, or else the call that builds it."""
    statement = location.statement
    is_applied_at_once = getattr(location.code.parent[location.node], "func", None) is location.node
    if isinstance(statement, ast.Assign) and not is_applied_at_once:
        return ast.unparse(statement.targets[0])
    return location.code.text(location.node)
