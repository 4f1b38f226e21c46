"""Finds the first backward with a gradient that is not finite, and the operation to blame."""

from collections.abc import Iterator
from dataclasses import dataclass

from workbench.analysis.events import Event, backward_event, moment_event, node_event
from workbench.findings.context import Context
from workbench.findings.finding import Finding
from workbench.trace.records import NonFinite


@dataclass(kw_only=True)
class NotFinite(Finding):
    """`saved` is the operation whose result or derivative went wrong, if operations were being watched."""

    backward: Event
    record: NonFinite


def find(context: Context) -> Iterator[NotFinite]:
    records = context.run.notes.non_finite
    if not records:
        return
    first, last = records[0], records[-1]
    # A later backward explains the first only if its forward was sound: after a step on NaN, everything is NaN.
    told = last if last.node is not None and last.forward_was_finite else first
    saved = None if told.node is None else node_event(context.trace, told.node)
    if first.loss:
        told = first
        saved = moment_event(first.loss.made)
    yield NotFinite(
        time=first.backward,
        names=context.run.weight_names(first.weights),
        affected=list(first.weights),
        saved=saved,
        backward=backward_event(context.trace, first.backward),
        record=told,
    )
