"""Finds the edges by which a backward got from its own iteration into an earlier one."""

from itertools import takewhile
from typing import NamedTuple

from workbench.analysis.edges import Edge
from workbench.analysis.events import node_event
from workbench.analysis.run import Run
from workbench.findings.context import Context
from workbench.findings.finding import CitedLine
from workbench.findings.shared.carry.carry import Carry, Pattern
from workbench.findings.shared.carry.leftover import find_leftover_carry
from workbench.findings.shared.carry.patterns import pattern_of, was_made_in
from workbench.source.stores import StoreDistance, find_store
from workbench.trace.records import COLLECTIONS, Holder
from workbench.trace.tables import NONE, between

_MOST_NAMED_EDGES = 50


class _Crossing(NamedTuple):
    edge: Edge
    loop: int


class _Names(NamedTuple):
    holders: tuple[Holder, ...]
    has_exact_indexes: bool
    """False if the names were taken from another tensor that the same line read, such as `memory[3]` for `memory[7]`."""


def find_carry(context: Context, nodes: list[int], backward: int) -> Carry | None:
    """Return how a backward got to some nodes of an earlier iteration. The node that matters most comes first."""
    run, trace = context.run, context.trace
    row = trace.backward(backward)
    loops_that_went_round = between(trace.turns, min(nodes), backward)["loop"].tolist()
    if row is None or run.iterations.training_loops.isdisjoint(loops_that_went_round):
        return None
    root = int(row["root"])
    crossings = _crossings(run, nodes, root)
    if not crossings:
        return find_leftover_carry(context, nodes[0], backward)

    edges = [crossing.edge for crossing in crossings]
    loop = crossings[0].loop
    producers = dict.fromkeys(edge.producer for edge in edges[:_MOST_NAMED_EDGES])
    names = [_names_of(run, producer) for producer in producers]
    store = find_store(context.program, names[0].holders, trace.site_of(edges[0].producer))
    pattern = pattern_of(run, edges, loop, nodes[0], root, store)
    if pattern in (Pattern.STATE, Pattern.EARLY) and loop not in trace.loops_at(int(row["site"])):
        pattern = Pattern.DEFERRED
    holders = [each.holders for each in names if each.holders]
    read = node_event(trace, edges[0].consumer)
    return Carry(pattern, loop, edges, read, holders, _best_name(names[0], pattern), store)


def carried_lines(context: Context, carry: Carry | None) -> list[CitedLine]:
    """Return the storing line, if the source shows one, and the line at which the value was seen to be read."""
    if carry is None:
        return []
    lines = []
    if read_at := context.trace.line_at(carry.read.site):
        lines.append(CitedLine(*read_at, carry.read.time))
    if carry.store:
        is_near = carry.store.distance <= StoreDistance.SAME_FUNCTION
        lines.insert(0 if is_near else 1, CitedLine(*carry.store.line, carry.producer))
    return lines


def _crossings(run: Run, nodes: list[int], root: int) -> list[_Crossing]:
    """Return, for each path from the root to the nodes, its first edge that leaves an iteration of a training loop."""
    on_the_way = run.edges.above(nodes)
    stack = [root if root in on_the_way else max(on_the_way)]
    seen = set(stack)
    crossings = []
    while stack:
        node = stack.pop()
        for below in run.edges.inputs(node):
            if below not in on_the_way:
                continue
            edge = Edge(node, below)
            loop = _loop_crossed(run, edge)
            if loop is not None:
                crossings.append(_Crossing(edge, loop))
            elif below not in seen:
                seen.add(below)
                stack.append(below)
    return sorted(crossings)


def _loop_crossed(run: Run, edge: Edge) -> int | None:
    trace = run.trace
    loops = (*trace.loops_at(trace.site_of(edge.consumer)), *trace.loops_at(trace.site_of(edge.producer)))
    for loop in dict.fromkeys(loops):
        if loop not in run.iterations.training_loops:
            continue
        iteration = run.iterations.turn_at(loop, edge.consumer)
        if iteration is None or iteration["time"] <= edge.producer:
            continue
        # The first iteration may use what was computed before the loop.
        if not iteration["first"] or was_made_in(run, edge.producer, loop):
            return loop
    return None


def _names_of(run: Run, node: int) -> _Names:
    """Return the names of the tensor that had this node."""
    reads = run.trace.reads
    for read in reads[(reads["node"] == node) & (reads["carrier"] != NONE)][::-1]:
        carrier = run.notes.carriers[read["carrier"]]
        if carrier.holders:
            return _Names(carrier.holders, carrier.named_at == read["time"])
    for snapshot in reversed(run.notes.snapshots):
        if holders := tuple(holder for held, holder in snapshot.holders if held == node):
            return _Names(holders, True)
    return _Names((), True)


def _best_name(names: _Names, pattern: Pattern) -> str:
    if not names.holders:
        return ""
    holder = names.holders[0]
    if pattern is Pattern.COLLECTED:
        steps_to_container = takewhile(lambda step: step[1] not in COLLECTIONS, holder.steps)
        return Holder(holder.root, tuple(steps_to_container)).name
    return holder.name if names.has_exact_indexes else holder.general_name
