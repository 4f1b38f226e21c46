"""Finds the backward that freed a graph, and the way by which a later one got into it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from workbench.analysis.edges import Edge
from workbench.analysis.events import Event, backward_event, node_event
from workbench.analysis.run import Run
from workbench.findings.context import Context
from workbench.findings.finding import Finding
from workbench.findings.shared.carry.carry import BackwardFinding
from workbench.findings.shared.carry.find import carried_lines, find_carry
from workbench.findings.shared.unexplained import unexplained_errors
from workbench.findings.shared.unwatched import holders_of
from workbench.trace.records import Conflict


@dataclass(kw_only=True)
class Freed(BackwardFinding):
    """`writes` holds the backward that freed the graph, if that was seen."""

    entry: Edge | None
    """The edge by which the failing backward entered the freed part of the graph."""


def find(context: Context) -> Iterator[Finding]:
    by_freeing_line: dict[object, list[Conflict]] = defaultdict(list)
    for conflict in context.run.notes.conflicts:
        if conflict.kind == "freed":
            freeing = _freed_by(context.run, conflict.node)
            line = context.trace.line_at(freeing.site) if freeing else None
            by_freeing_line[line].append(conflict)
    entries = _Entries(context.run)
    for conflicts in by_freeing_line.values():
        last_backward = conflicts[-1].backward
        yield _finding(context, [conflict for conflict in conflicts if conflict.backward == last_backward], entries)
    yield from unexplained_errors(context, "freed")


def _freed_by(run: Run, node: int) -> Event | None:
    row = run.trace.node(node)
    if row is None or not row["freed"] or run.trace.backward(int(row["freed"])) is None:
        return None
    return backward_event(run.trace, int(row["freed"]))


def _finding(context: Context, conflicts: list[Conflict], entries: "_Entries") -> Freed:
    run, lead = context.run, conflicts[0]
    nodes = [conflict.node for conflict in conflicts]
    freeing = _freed_by(run, lead.node)
    carry = find_carry(context, nodes, lead.backward)
    backward = backward_event(run.trace, lead.backward)
    if carry and freeing and _is_inside(run, freeing, carry.loop) and not _is_inside(run, backward, carry.loop):
        carry = None  # one backward is in the loop and one after it, so they would clash even in a single iteration
    if carry:
        entry: Edge | None = carry.crossings[0]
        names = [carry.name] if carry.name else []
    elif run.notes.unwatched:
        entry = None
        names = holders_of(run, lead.node, except_node=run.root_of(lead.backward)) or holders_of(run, lead.node)
    else:
        entry = entries.towards(nodes, lead.backward)
        names = run.names_of(entry.producer) if entry else []
    return Freed(
        time=lead.backward,
        raised=run.conflict_that_raised(lead.backward) is lead,
        names=names,
        conflicts=conflicts,
        saved=node_event(run.trace, lead.node),
        writes=[freeing] if freeing and freeing.time < lead.backward else [],
        backward=backward,
        carry=carry,
        carried=carried_lines(context, carry),
        entry=entry,
    )


def _is_inside(run: Run, backward: Event, loop: int) -> bool:
    return loop in run.trace.loops_at(backward.site)


class _Border(NamedTuple):
    """Where a backward passed from nodes that were still whole into freed ones."""

    newest_consumers: dict[int, int]
    """For each freed node on the border, the newest of the whole ones that lead to it."""
    behind: set[int]
    """Those freed nodes, and all that they depend on."""


class _Entries:
    """One backward can run into thousands of freed graphs, so its own graph is walked once."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._borders: dict[int, _Border] = {}

    def towards(self, nodes: list[int], backward: int) -> Edge | None:
        """Return the newest edge from a node that was still whole into the freed part that holds these nodes."""
        if backward not in self._borders:
            self._borders[backward] = self._border_of(backward)
        consumers, behind = self._borders[backward]
        on_the_way = self._run.edges.above_among(nodes, behind)
        producer = max((node for node in on_the_way if node in consumers), default=None)
        return None if producer is None else Edge(consumers[producer], producer)

    def _border_of(self, backward: int) -> _Border:
        edges = self._run.edges
        root = self._run.root_of(backward)
        reached = edges.below([] if root is None else [root], unless_freed_by=backward)
        whole = sorted(node for node in reached if not edges.is_freed(node, backward))
        consumers = {below: node for node in whole for below in edges.inputs(node) if edges.is_freed(below, backward)}
        return _Border(consumers, edges.below(consumers))
