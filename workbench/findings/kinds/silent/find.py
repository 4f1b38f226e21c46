"""Finds the backwards that read other values than had been saved for them."""

from collections.abc import Iterator

from workbench.analysis.events import Event
from workbench.findings.context import Context
from workbench.findings.shared.changes.find import by_writing_line, changed
from workbench.findings.shared.changes.finding import Changed
from workbench.trace.records import Change, Conflict
from workbench.trace.tables import NONE, between
from workbench.trace.trace import Trace


def find(context: Context) -> Iterator[Changed]:
    def writes_of(conflict: Conflict, most: int | None = None) -> list[Event]:
        return [_as_event(context.trace, change) for change in conflict.changes[:most]]

    def saving_lines(conflicts: list[Conflict]) -> set[object]:
        return {context.trace.line_at(context.trace.site_of(conflict.node)) for conflict in conflicts}

    groups = list(by_writing_line(context, "silent", writes_of))
    # NumPy's first write may be known only to lie between two lines. If it comes again, its own line is found.
    with_line = [group for group in groups if group[0].changes[0].since == NONE and group[0].route == "numpy"]
    explained = set().union(*map(saving_lines, with_line))
    repeated = [group for group in groups if group[0].changes[0].since != NONE and saving_lines(group) <= explained]
    for conflicts in groups:
        if conflicts in repeated:
            continue
        first_backward = conflicts[0].backward
        finding = changed(context, conflicts, first_backward, writes_of)
        wrong = [node for conflict in conflicts if conflict.backward == first_backward for node in conflict.needed_by]
        finding.affected = context.run.edges.weights_below(wrong)
        earlier = [group[0].backward for group in repeated if saving_lines(group) & saving_lines(conflicts)]
        if conflicts in with_line and min(earlier, default=first_backward) < first_backward:
            finding.first_harm = min(earlier)
        yield finding


def _as_event(trace: Trace, change: Change) -> Event:
    logged = between(trace.writes, change.time, change.time + 1)
    flags = int(logged["flags"][0]) if len(logged) else 0
    since = None if change.since == NONE else change.since
    return Event(change.site, change.time, last=change.time, call=change.call, flags=flags, since=since)
