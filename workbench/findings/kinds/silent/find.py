"""Finds the backwards that read other values than had been saved for them."""

from collections.abc import Iterator
from itertools import filterfalse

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
    explained = set().union(*map(saving_lines, filter(_has_numpys_line, groups)))

    def is_explained_by_a_repeat(conflicts: list[Conflict]) -> bool:
        return conflicts[0].changes[0].since != NONE and saving_lines(conflicts) <= explained

    unplaced = [(group[0].backward, saving_lines(group)) for group in filter(is_explained_by_a_repeat, groups)]
    for conflicts in filterfalse(is_explained_by_a_repeat, groups):
        first_backward = conflicts[0].backward
        finding = changed(context, conflicts, first_backward, writes_of)
        wrong = [node for conflict in conflicts if conflict.backward == first_backward for node in conflict.needed_by]
        finding.affected = context.run.edges.weights_below(wrong)
        if _has_numpys_line(conflicts):
            lines = saving_lines(conflicts)
            earlier = [time for time, its_lines in unplaced if time < first_backward and its_lines & lines]
            finding.first_harm = min(earlier, default=0)
        yield finding


def _has_numpys_line(conflicts: list[Conflict]) -> bool:
    return conflicts[0].changes[0].since == NONE and conflicts[0].route == "numpy"


def _as_event(trace: Trace, change: Change) -> Event:
    logged = between(trace.writes, change.time, change.time + 1)
    flags = int(logged["flags"][0]) if len(logged) else 0
    since = None if change.since == NONE else change.since
    return Event(change.site, change.time, last=change.time, call=change.call, flags=flags, since=since)
