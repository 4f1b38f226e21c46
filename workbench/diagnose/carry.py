"""Finds the edge by which a backward got from its own iteration into an earlier one, and what kind of carry that is."""

import re
from itertools import takewhile

from workbench.diagnose.fault import Carry, CarryCause, Event
from workbench.graph.run import Run
from workbench.syntax import variables
from workbench.syntax.code import Program
from workbench.syntax.stores import Store, find_store
from workbench.trace.records import Holder
from workbench.trace.tables import FIRST_TIME, NONE, between

_SUMMING = re.compile(r"(Add|Sub|Mul|Div|Neg|Mean|Sum|Stack|Cat|Clone)Backward\d")


def find_carry(run: Run, program: Program, nodes: list[int], backward: int) -> Carry | None:
    """`nodes` are those in conflict, with the one that matters most first."""
    row = run.trace.backward(backward)
    turns = between(run.trace.turns, min(nodes), backward)
    if row is None or not run.iterations.training_loops.intersection(turns["loop"].tolist()):
        return None
    crossings = _crossings(run, nodes, int(row["root"]))
    if not crossings:
        return None
    consumer, producer, loop = crossings[0]
    named = [_holders(run, old) for old in dict.fromkeys(old for _, old, _ in crossings[:50])]
    holders, exact = named[0]
    store = find_store(program, holders, run.trace.site_of(producer))
    edges = [(new, old) for new, old, _ in crossings]
    shown = holders[0] if holders else None
    name = "" if shown is None else shown.name if exact else shown.general_name
    cause = _cause(run, edges, loop, nodes[0], int(row["root"]), store)
    if cause in ("state", "early") and loop not in run.trace.loops_at(int(row["site"])):
        cause = "deferred"
    if cause == "collected" and shown and shown.steps:
        name = Holder(shown.root, tuple(takewhile(lambda step: step[1] not in ("list", "deque"), shown.steps))).name
    read = Event(run.trace.site_of(consumer), consumer)
    return Carry(cause, loop, edges, read, [holders for holders, _ in named if holders], name, store)


def _crossings(run: Run, nodes: list[int], root: int) -> list[tuple[int, int, int]]:
    """On the ways from the root to the nodes, the first edge of each that leaves the turn of a training loop."""
    on_the_way = run.edges.above(nodes)
    stack = [root] if root in on_the_way else [max(on_the_way)]
    seen, found = set(stack), []
    while stack:
        node = stack.pop()
        for below in run.edges.inputs(node):
            if below in on_the_way:
                if (loop := _loop_crossed(run, node, below)) is not None:
                    found.append((node, below, loop))
                elif below not in seen:
                    seen.add(below)
                    stack.append(below)
    return sorted(found)


def _loop_crossed(run: Run, consumer: int, producer: int) -> int | None:
    trace = run.trace
    reading, making = trace.loops_at(trace.site_of(consumer)), trace.loops_at(trace.site_of(producer))
    for loop in dict.fromkeys((*reading, *making)):
        turn = run.iterations.turn_at(loop, consumer) if loop in run.iterations.training_loops else None
        if turn is not None and turn["time"] > producer and (not turn["first"] or _made_in(run, producer, loop)):
            return loop
    return None


def _made_in(run: Run, node: int, loop: int) -> bool:
    """Whether a node was made in this loop, be it in an earlier run of the cell."""

    def header(index: int) -> str:
        frame = run.notes.frames[run.notes.loops[index].header]
        return run.trace.code(frame.source, frame.line) or f"{frame.source}:{frame.line}"

    loops = run.trace.loops_at(run.trace.site_of(node))
    return loop in loops or (node < run.notes.start and header(loop) in map(header, loops))


def _holders(run: Run, node: int) -> tuple[tuple[Holder, ...], bool]:
    """The names of the tensor that had this node, and whether their indexes are known to be this tensor's."""
    reads = run.trace.reads
    for read in reads[(reads["node"] == node) & (reads["carrier"] != NONE)][::-1]:
        carrier = run.notes.carriers[read["carrier"]]
        if carrier.holders:
            return carrier.holders, carrier.named_at == read["time"]
    censuses = reversed(run.notes.censuses)
    return next((found for c in censuses if (found := tuple(h for held, h in c.holders if held == node))), ()), True


def _cause(run: Run, edges: list[tuple[int, int]], loop: int, node: int, root: int, store: Store | None) -> CarryCause:
    trace = run.trace
    consumer, producer = edges[0]
    site = trace.site_of(producer)
    turn = run.iterations.turn_at(loop, consumer)
    assert turn is not None
    if not _made_in(run, producer, loop):
        return "reused"
    remade = between(trace.nodes, int(turn["time"]), root + 1)
    remade = remade[remade["site"] == site]["time"].tolist()
    used_before = _was_reached_before(run, node, consumer)
    if all(_only_summed(run, new, root) for new, _ in edges[:20]) and _is_running_sum(run, consumer, producer):
        return "total" if used_before else "deferred"
    if store and store.storing.adds and store.holder.steps and not _replaces_items(store):
        used_now = not run.edges.below([root]).isdisjoint(remade) and trace.site_of(consumer) in {
            trace.site_of(user) for fresh in remade for user in run.edges.consumers(fresh)
        }
        if used_before:
            return "collected" if used_now else "stored"
        return "deferred" if loop not in trace.loops_at(trace.site_of(consumer)) else "stored"
    if store is None and not remade and producer >= FIRST_TIME and not trace.stack(site)[-1].user:
        return "reused"  # a library has cached it
    feeds_itself = store and variables.key(store.storing.target) in variables.keys_in(store.storing.value)
    if used_before and not remade and not feeds_itself and producer >= run.notes.start:
        return "reused"  # the user's code has cached it: this turn did not compute it again
    return "state" if used_before or feeds_itself or producer < run.notes.start else "early"


def _replaces_items(store: Store) -> bool:
    """`states[layer] = ...` keeps a state in a list, where `memory.append(...)` collects."""
    return hasattr(store.statement, "targets") and store.distance == 0


def _is_running_sum(run: Run, consumer: int, producer: int) -> bool:
    trace = run.trace
    adds = all(trace.operation_of(node).startswith(("Add", "Sub")) for node in (consumer, producer))
    return adds and trace.frame_at(trace.site_of(consumer)) is not None and "mm" not in trace.operation_of(producer)


def _only_summed(run: Run, node: int, root: int) -> bool:
    """Whether nothing but sums and scalings lie between a node and the root."""
    on_the_way = run.edges.above([node]) & run.edges.below([root])
    return all(_SUMMING.fullmatch(run.trace.operation_of(other)) for other in on_the_way)


def _was_reached_before(run: Run, node: int, time: int) -> bool:
    earlier = between(run.trace.backwards, node, time)
    return run.edges.is_freed(node, time) or not run.edges.above([node]).isdisjoint(earlier["root"].tolist())
