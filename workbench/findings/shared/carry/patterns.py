"""Tells a hidden state from a running total, a replay buffer, and the other things that carry a graph."""

import ast
import re

from workbench.analysis.edges import Edge
from workbench.analysis.run import Run
from workbench.findings.shared.carry.carry import Pattern
from workbench.source import variables
from workbench.source.stores import Store, StoreDistance
from workbench.trace.tables import FIRST_TIME, between

_SUMMING = re.compile(r"(Add|Sub|Mul|Div|Neg|Mean|Sum|Stack|Cat|Clone)Backward\d")
_MOST_EDGES = 20


def pattern_of(run: Run, edges: list[Edge], loop: int, failed: int, root: int, store: Store | None) -> Pattern:
    """Return what the program does with the value that these edges lead to. `failed` is the node that backward met."""
    trace = run.trace
    consumer, producer = edges[0]
    if not was_made_in(run, producer, loop):
        return Pattern.REUSED
    remade = _made_again(run, edges[0], loop, root)
    had_its_backward = _was_reached_before(run, failed, consumer)

    if _is_running_sum(run, edges[0]) and all(_is_only_summed(run, e.consumer, root) for e in edges[:_MOST_EDGES]):
        return Pattern.TOTAL if had_its_backward else Pattern.DEFERRED
    if store and _collects(store):
        if had_its_backward:
            return Pattern.COLLECTED if _new_items_are_used_too(run, consumer, remade, root) else Pattern.STORED
        return Pattern.STORED if loop in trace.loops_at(trace.site_of(consumer)) else Pattern.DEFERRED

    is_made_by_library = producer >= FIRST_TIME and not trace.stack(trace.site_of(producer))[-1].user
    if store is None and not remade and is_made_by_library:
        return Pattern.REUSED  # the library has cached it
    if producer < run.notes.start or (store and _feeds_itself(store)):
        return Pattern.STATE
    if had_its_backward:
        return Pattern.STATE if remade else Pattern.REUSED
    return Pattern.EARLY


def pattern_of_leftover(run: Run, edge: Edge, successor: int, root: int, store: Store | None) -> Pattern | None:
    """Return the same for a value from before the recording, judged by the node that its name has gone on to hold."""
    if store and _collects(store):
        is_used_whole = _new_items_are_used_too(run, edge.consumer, [successor], root)
        return Pattern.COLLECTED if is_used_whole else Pattern.STORED
    if successor not in run.edges.above([edge.producer]):
        return None
    if _is_running_sum(run, Edge(edge.consumer, successor)) and _is_only_summed(run, edge.consumer, root):
        return Pattern.TOTAL
    return Pattern.STATE


def was_made_in(run: Run, node: int, loop: int) -> bool:
    """Return whether a node was made in this loop, be it in an earlier run of the cell."""

    def header(index: int) -> str:
        frame = run.notes.frames[run.notes.loops[index].header]
        return run.trace.code(frame.source, frame.line) or f"{frame.source}:{frame.line}"

    loops = run.trace.loops_at(run.trace.site_of(node))
    return loop in loops or (node < run.notes.start and header(loop) in map(header, loops))


def _made_again(run: Run, edge: Edge, loop: int, root: int) -> list[int]:
    """Return the nodes that the producer's line has made in the consumer's iteration."""
    iteration = run.iterations.turn_at(loop, edge.consumer)
    assert iteration is not None
    nodes = between(run.trace.nodes, int(iteration["time"]), root + 1)
    return nodes[nodes["site"] == run.trace.site_of(edge.producer)]["time"].tolist()


def _was_reached_before(run: Run, node: int, time: int) -> bool:
    earlier_roots = between(run.trace.backwards, node, time)["root"].tolist()
    return run.edges.is_freed(node, time) or not run.edges.above([node]).isdisjoint(earlier_roots)


def _is_running_sum(run: Run, edge: Edge) -> bool:
    trace = run.trace
    both_add = all(trace.operation_of(node).startswith(("Add", "Sub")) for node in edge)
    is_a_layer = "mm" in trace.operation_of(edge.producer)
    return both_add and not is_a_layer and trace.frame_at(trace.site_of(edge.consumer)) is not None


def _is_only_summed(run: Run, node: int, root: int) -> bool:
    """Return whether nothing but sums and scalings lie between a node and the root."""
    on_the_way = run.edges.above([node]) & run.edges.below([root])
    return all(_SUMMING.fullmatch(run.trace.operation_of(other)) for other in on_the_way)


def _collects(store: Store) -> bool:
    """`memory.append(...)` collects, where `states[layer] = cell(...)` keeps a state in a list."""
    replaces_item = isinstance(store.statement, ast.Assign) and store.distance is StoreDistance.SAME_STATEMENT
    return store.assignment.adds and bool(store.holder.steps) and not replaces_item


def _new_items_are_used_too(run: Run, consumer: int, remade: list[int], root: int) -> bool:
    """Return whether this iteration's own items go into the loss by the same line as the old ones."""
    sites_of_use = {run.trace.site_of(user) for node in remade for user in run.edges.consumers(node)}
    return run.trace.site_of(consumer) in sites_of_use and not run.edges.below([root]).isdisjoint(remade)


def _feeds_itself(store: Store) -> bool:
    return variables.last_word(store.assignment.target) in variables.words_in(store.assignment.value)
