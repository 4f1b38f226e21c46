"""Explains a graph that is left from before the recording, as when the magic is added to a cell that has just failed.

Such a run fails in its first iteration, so no carry is seen from start to end. But the old tensor is seen being read, and
by the failure its name often holds a new one, which shows what the loop does with it.
"""

from typing import NamedTuple

from workbench.analysis.edges import Edge
from workbench.analysis.events import backward_event, node_event
from workbench.analysis.run import Run
from workbench.findings.card import Card
from workbench.findings.context import Context
from workbench.findings.shared.carry.carry import BackwardFinding, Carry, Pattern
from workbench.findings.shared.carry.patterns import pattern_of_leftover
from workbench.findings.shared.unwatched import holders_of, whole_name
from workbench.findings.words import named, quoted
from workbench.source.stores import find_store
from workbench.trace.records import Holder
from workbench.trace.tables import FIRST_TIME, NONE, Wrote, between


class _Entry(NamedTuple):
    """An edge into the old graph, with the names that the old tensor had when it was read."""

    edge: Edge
    holders: tuple[Holder, ...]


def find_leftover_carry(context: Context, node: int, backward: int) -> Carry | None:
    """Return how the loop carries the tensor through which a backward got to a node of the old graph."""
    run, trace = context.run, context.trace
    entries = _entries(run, node, backward)
    root = run.root_of(backward)
    if not entries or root is None:
        return None
    edge, holders = entries[0]
    successor = _successor(run, holders, backward)
    if successor is None:
        return None
    loops_around_backward = trace.loops_at(backward_event(trace, backward).site)
    loops = [loop for loop in trace.loops_at(trace.site_of(successor)) if loop in loops_around_backward]
    store = find_store(context.program, holders, trace.site_of(successor))
    pattern = pattern_of_leftover(run, edge, successor, root, store)
    if not loops or pattern is None:
        return None
    name = whole_name(holders[0]) if pattern is Pattern.COLLECTED else holders[0].general_name
    edges = [entry.edge for entry in entries]
    read = node_event(trace, edge.consumer)
    return Carry(pattern, loops[-1], edges, read, [entry.holders for entry in entries], name, store)


def tell_of_leftover(context: Context, finding: BackwardFinding, card: Card) -> None:
    """Put the name that holds the old graph on the card, if the finding is about such a graph."""
    entries = _entries(context.run, finding.saved.time, finding.time)
    if not entries:
        card.gaps += _holders_of_old_loss(context.run, finding)
        return
    edge, holders = entries[0]
    name = quoted(whole_name(holders[0]))
    if finding.carry is None:
        card.headline = f"{name} still holds a graph from before this check, which backward can no longer use."
        card.cause = f"{name} remembers how it was computed, so this backward went on into that earlier computation."
        card.rows.insert(-1, context.phrases.row("carried", node_event(context.trace, edge.consumer), f"uses {name}"))
        card.usual_repair = "Compute it again before each backward, or detach it." + _pointer_to_replay(context.run)
    for position, row in enumerate(card.rows):
        if row.label == "changed" and row.place == "not seen":
            row.remark = "in place, some time after that"
            card.rows.insert(1, card.rows.pop(position))
            break
    card.gaps = [
        "That graph is left from code that was not recorded, such as an earlier run of this cell, so its lines were not "
        f"seen. An edit does not remove it: run the code that first makes {quoted(holders[0].root)} again, too."
    ]


def _holders_of_old_loss(run: Run, finding: BackwardFinding) -> list[str]:
    """Return a sentence if the backward started in the old graph, so that nothing was seen reading from it."""
    root = run.root_of(finding.time)
    if root is None or root >= FIRST_TIME or _was_spoiled_in_sight(run, finding.saved.time, finding.time):
        return []
    holders = holders_of(run, finding.saved.time)
    return [f"The graph is held by {named(holders)}.{_pointer_to_replay(run)}"] if holders else []


def _pointer_to_replay(run: Run) -> str:
    is_notebook = any(source.cell is not None for source in run.notes.sources)
    return f" To see the earlier lines too, run {quoted('%gradcheck last --replay')}." if is_notebook else ""


def _entries(run: Run, node: int, backward: int) -> list[_Entry]:
    """Return the ways into an old graph that was spoiled before the recording, in the order in which they were read."""
    if node >= FIRST_TIME or _was_spoiled_in_sight(run, node, backward):
        return []
    on_the_way = run.edges.above([node]) & run.nodes_reached_by(backward)
    reads = between(run.trace.reads, run.notes.start, backward)
    entries: dict[tuple[Holder, ...], _Entry] = {}
    for read in reads[(reads["node"] < FIRST_TIME) & (reads["carrier"] != NONE)]:
        producer = int(read["node"])
        holders = run.notes.carriers[read["carrier"]].holders
        consumers = [other for other in run.edges.consumers(producer) if other >= read["time"] and other in on_the_way]
        if holders and consumers and producer in on_the_way:
            entries.setdefault(holders, _Entry(Edge(min(consumers), producer), holders))
    return list(entries.values())


def _was_spoiled_in_sight(run: Run, node: int, backward: int) -> bool:
    """Return whether the recording has the backward that freed the node, or a write to what it had saved."""
    writes = between(run.trace.writes, 0, backward)
    written = set(writes[writes["flags"] & Wrote.UNSEEN == 0]["storage"].tolist())
    saved = {conflict.storage for conflict in run.notes.conflicts if conflict.node == node and conflict.kind != "freed"}
    return run.edges.is_freed(node, backward) or not written.isdisjoint(saved)


def _successor(run: Run, holders: tuple[Holder, ...], backward: int) -> int | None:
    """Return the newest node of this recording that one of the old tensor's names held when the backward failed."""
    names = {holder.general_name for holder in holders}
    snapshot = next((snapshot for snapshot in run.notes.snapshots if snapshot.time >= backward), None)
    if snapshot is None:
        return None
    held = [node for node, holder in snapshot.holders if node >= run.notes.start and holder.general_name in names]
    return max(held, default=None)
