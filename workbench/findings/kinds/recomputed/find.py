"""Finds the checkpoint whose second run differed from its first."""

from collections.abc import Iterator
from dataclasses import dataclass

from workbench.analysis.events import Event, moment_event, node_event
from workbench.findings.context import Context
from workbench.findings.finding import CitedLine, Finding
from workbench.trace.records import Failure


@dataclass(kw_only=True)
class Recomputed(Finding):
    """`saved` is the operation whose saved tensor came out differently, and `origin` the call of `checkpoint`."""

    backward: Event
    failure: Failure


def find(context: Context) -> Iterator[Recomputed]:
    failure = context.run.notes.failure
    if failure is None or failure.reason != "recomputed":
        return
    saved = node_event(context.trace, failure.nodes[0]) if failure.nodes else None
    yield Recomputed(
        time=failure.raised.time,
        raised=True,
        saved=saved,
        backward=moment_event(failure.raised),
        origin=_checkpoint_call(context, saved) if saved else None,
        failure=failure,
    )


def _checkpoint_call(context: Context, saved: Event) -> CitedLine | None:
    """Return the user's last line before the innermost `checkpoint` in an operation's stack."""
    found = None
    last_line = None
    for frame in context.trace.stack(saved.site):
        if frame.user:
            last_line = CitedLine(frame.source, frame.line, saved.time)
        elif frame.function == "checkpoint":
            found = last_line
    return found
