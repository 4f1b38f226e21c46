"""The writes that lie between a save and the backward that failed on it."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import replace

from workbench.diagnose.fault import Event
from workbench.trace.records import Conflict, Frame
from workbench.trace.tables import FIRST_TIME, NONE, Wrote, between, nodes_before
from workbench.trace.trace import Trace


class History:
    """The writes to one version counter up to a backward.

    Memory does not tell counters apart, so the writes are followed back from the version that the backward met. One that
    does not lead up to it went through another alias, and a leap in the versions is a write that was not seen.
    """

    def __init__(self, trace: Trace, conflict: Conflict, backward_site: int) -> None:
        self._trace = trace
        self._backward = Event(backward_site, conflict.backward, conflict.backward, since=NONE)
        rows = between(trace.writes, 0, conflict.failed_at)
        rows = rows[(rows["storage"] == conflict.storage) & (rows["flags"] & Wrote.UNVERSIONED == 0)]
        if conflict.weight != NONE:
            rows = rows[(rows["weight"] == conflict.weight) | (rows["weight"] == NONE)]
        self._events: list[Event] = []
        self._before: list[int | None] = []
        self._made: list[int] = []
        expected, following = conflict.version or 0, self._backward
        ordered = rows[rows["after"].argsort(kind="stable")] if (rows["count"] > 1).any() else rows
        for time, last, count, site, call, _, _, before, after, flags, made in reversed(ordered.tolist()):
            if after > expected and count == 1:
                continue
            if after < expected:
                self._add(Event(following.site, following.time, following.time, since=site), None, 0)
            unseen = NONE if flags & Wrote.UNSEEN else None
            following = Event(site, time, last, count, trace.word(call), flags, unseen)
            self._add(following, before, made)
            expected = min(expected, before)
        for values in (self._events, self._before, self._made):
            values.reverse()
        self._lasts = [event.last for event in self._events]

    def _add(self, event: Event, before: int | None, made: int) -> None:
        self._events.append(event)
        self._before.append(before)
        self._made.append(made)

    def first_after(self, conflict: Conflict) -> int:
        """The position of the first write after a save."""
        node, events = conflict.node, self._events
        if node < FIRST_TIME:  # when it was saved is not known, but it was before the last write
            return max(len(events) - 1, 0)
        index, site = bisect_right(self._lasts, node), self._trace.site_of(node)
        if conflict.slot == "tensors":  # a custom function saves at the end of its forward, after its own writes
            stack = self._trace.stack(site)
            while index < len(events) and stack and self._inside(events[index], node, stack):
                index += 1
        elif index and not conflict.slot.startswith("result"):  # `x *= x` saves first, and then writes
            same_call = nodes_before(node) - nodes_before(events[index - 1].time) < self._made[index - 1]
            index -= same_call
        return index

    def _inside(self, event: Event, node: int, stack: list[Frame]) -> bool:
        own = self._trace.stack(event.site)[: len(stack)] == stack
        return own and nodes_before(event.time) == nodes_before(node) + 1

    def version_before(self, index: int) -> int | None:
        return self._before[index] if index < len(self._before) else None

    def writes_from(self, index: int, saved_at: int, most: int | None = None) -> list[Event]:
        events = self._events[index : most and index + most] or [self._backward]
        sites = [saved_at, *(event.site for event in events)]
        return [
            event if event.since is None else replace(event, since=previous)
            for event, previous in zip(events, sites, strict=False)
        ]


def by_line(trace: Trace, events: Iterable[Event]) -> list[Event]:
    """One event for each source line, in the order of their first occurrence."""
    lines: dict[object, Event] = {}
    for event in events:
        key = (trace.line_at(event.site), event.since is None)
        if known := lines.get(key):
            known.count += event.count
            known.last = max(known.last, event.last, event.time)
        else:
            lines[key] = replace(event, last=max(event.last, event.time))
    return list(lines.values())
