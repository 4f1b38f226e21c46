"""Gradients that became NaN or infinite."""

from collections.abc import Iterator

from workbench.diagnose.backwards import backward_event
from workbench.diagnose.fault import Event, Fault
from workbench.graph.run import Run
from workbench.syntax.code import Program


def find(run: Run, program: Program) -> Iterator[Fault]:
    records = run.notes.non_finite
    if not records:
        return
    first, last = records[0], records[-1]
    # A later backward explains the first only if its forward was sound: after a step on NaN, everything is NaN.
    told = last if last.node is not None and last.forward_was_finite else first
    fault = Fault("nan", first.backward, non_finite=told, affected=list(first.weights))
    fault.names = run.weight_names(first.weights)
    fault.backward = backward_event(run.trace, first.backward)
    if told.node is not None:
        fault.saved = Event(run.trace.site_of(told.node), told.node)
    yield fault
