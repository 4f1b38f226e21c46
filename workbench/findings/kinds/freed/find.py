"""Finds the backward that freed a graph, and the way by which a later one got into it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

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
    for conflicts in by_freeing_line.values():
        last_backward = conflicts[-1].backward
        yield _finding(context, [conflict for conflict in conflicts if conflict.backward == last_backward])
    yield from unexplained_errors(context, "freed")


def _freed_by(run: Run, node: int) -> Event | None:
    row = run.trace.node(node)
    if row is None or not row["freed"] or run.trace.backward(int(row["freed"])) is None:
        return None
    return backward_event(run.trace, int(row["freed"]))


def _finding(context: Context, conflicts: list[Conflict]) -> Freed:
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
        entry = _entry(run, nodes, lead.backward)
        names = names_of(run, entry.producer) if entry else []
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


def names_of(run: Run, node: int) -> list[str]:
    holders = [holder for snapshot in run.notes.snapshots for held, holder in snapshot.holders if held == node]
    return list(dict.fromkeys(holder.name for holder in holders))


def _entry(run: Run, nodes: list[int], backward: int) -> Edge | None:
    """Return the newest edge from a node that was still whole into the freed part."""
    root = run.root_of(backward)
    if root is None:
        return None
    on_the_way = run.edges.above(nodes)
    reached = run.edges.below([root], unless_freed_by=backward) & on_the_way
    whole = [node for node in reached if not run.edges.is_freed(node, backward)]
    edges = [Edge(node, below) for node in whole for below in run.edges.inputs(node) if below in on_the_way]
    entries = [edge for edge in edges if run.edges.is_freed(edge.producer, backward)]
    return max(entries, key=lambda edge: (edge.producer, edge.consumer), default=None)
