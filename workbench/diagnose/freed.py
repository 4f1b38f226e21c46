"""Backwards that reached nodes which an earlier backward had freed."""

from collections import defaultdict
from collections.abc import Iterator

from workbench.diagnose.backwards import backward_event, first_conflict
from workbench.diagnose.carry import find_carry
from workbench.diagnose.fault import Event, Fault
from workbench.graph.run import Run
from workbench.syntax.code import Program
from workbench.trace.records import Conflict


def find(run: Run, program: Program) -> Iterator[Fault]:
    groups: dict[object, list[Conflict]] = defaultdict(list)
    for conflict in run.notes.conflicts:
        if conflict.kind == "freed":
            freer = _freed_by(run, conflict.node)
            groups[freer and run.trace.line_at(freer.site)].append(conflict)
    for conflicts in groups.values():
        yield _fault(run, program, [conflict for conflict in conflicts if conflict.backward == conflicts[-1].backward])


def _freed_by(run: Run, node: int) -> Event | None:
    row = run.trace.node(node)
    if row is None or not row["freed"] or run.trace.backward(int(row["freed"])) is None:
        return None
    return backward_event(run.trace, int(row["freed"]))


def _fault(run: Run, program: Program, conflicts: list[Conflict]) -> Fault:
    lead, nodes = conflicts[0], [conflict.node for conflict in conflicts]
    fault = Fault("freed", lead.backward, conflicts=conflicts, backward=backward_event(run.trace, lead.backward))
    fault.raised = first_conflict(run, lead.backward) == lead
    fault.saved = Event(run.trace.site_of(lead.node), lead.node)
    freer = _freed_by(run, lead.node)
    fault.writes = [freer] if freer and freer.time < lead.backward else []
    fault.carry = find_carry(run, program, nodes, lead.backward)
    if fault.carry:
        fault.cause, fault.entry = fault.carry.cause, fault.carry.crossings[0]
        fault.names = [fault.carry.name] if fault.carry.name else []
    else:
        fault.cause, fault.entry = "shared" if fault.writes else "unknown", _entry(run, nodes, lead.backward)
        held = (
            holder
            for census in run.notes.censuses
            for node, holder in census.holders
            if fault.entry and node == fault.entry[1]
        )
        fault.names = list(dict.fromkeys(holder.name for holder in held))
    return fault


def _entry(run: Run, nodes: list[int], backward: int) -> tuple[int, int] | None:
    """The newest edge from a node that was still whole into the freed part."""
    row = run.trace.backward(backward)
    on_the_way = run.edges.above(nodes)
    whole = run.edges.below([] if row is None else [int(row["root"])], unless_freed_by=backward) & on_the_way
    edges = [
        (node, below)
        for node in whole
        if not run.edges.is_freed(node, backward)
        for below in run.edges.inputs(node)
        if below in on_the_way and run.edges.is_freed(below, backward)
    ]
    return max(edges, key=lambda edge: edge[::-1], default=None)
