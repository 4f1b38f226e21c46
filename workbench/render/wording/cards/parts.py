"""What the cards of several kinds have in common."""

from workbench.diagnose.fault import Event, Fault
from workbench.render.card import Card, Row, quoted
from workbench.render.wording.phrases import Phrases, count
from workbench.trace.tables import FIRST_TIME, NONE, Wrote

CAUSES = {
    "state": "{carrier} passes from one iteration to the next with its graph, so this backward went back into {earlier}.",
    "stored": "{carrier} was stored with its graph, so this backward went back into {earlier}.",
    "collected": "{carrier} is never emptied, so this backward went back into {earlier}.",
    "total": "{carrier} is a running total that is never reset, so this backward went back into {earlier}.",
    "reused": "{carrier} was computed once and is used again in each iteration, so this backward went back into {earlier}.",
    "early": "{carrier} was computed for the next iteration before this one's step, so it belongs to the old weights.",
    "deferred": "The backward waits until after the loop, and by then later turns have changed what earlier ones saved.",
    "step": "The weights were changed between a forward pass and its backward.",
    "forward": "The forward pass overwrites a tensor that an earlier operation still needs for its gradient.",
    "buffer": "The tensor is written to again while an earlier use of it still waits for backward.",
    "backward": "A backward changes a saved tensor in place, and a later backward needs it as it was.",
    "broadcast": "DistributedDataParallel broadcasts its buffers before each forward pass, also between two that share a backward.",
    "shared": "Two backwards go through the same operations, and the first frees what they saved.",
    "unknown": "The cause was not seen.",
}
CALLS = {
    "__setitem__": "assignment",
    "embedding": "embedding, which renormalises its rows under max_norm",
    "broadcast_buffers": "the broadcast of buffers",
}


def subject_of(fault: Fault, otherwise: str = "A tensor") -> str:
    return quoted(fault.names[0]) if fault.names else otherwise


def cause_of(phrases: Phrases, fault: Fault) -> str:
    carrier = quoted(fault.carry.name) if fault.carry and fault.carry.name else "A tensor"
    graph = (
        "a graph that an earlier backward had freed" if fault.kind == "freed" else "a graph built from the old values"
    )
    return CAUSES[fault.cause].format(carrier=carrier, earlier=graph)


def carry_rows(phrases: Phrases, fault: Fault) -> list[Row]:
    carry = fault.carry
    if carry is None:
        return []
    when = phrases.span(carry.producer, carry.read.time)
    name = f" as {quoted(carry.name)}" if carry.name else ""
    store = carry.store
    if store and (line := (store.code.index, store.statement.lineno)) != phrases.trace.line_at(carry.read.site):
        row = phrases.source_row("carried", when, line, f"read back{name} at {phrases.place(carry.read.site)}")
        row.line = phrases.trace.line_at(carry.read.site)  # the picture has no row for a line that only stores
        return [row]
    row = phrases.row("carried", carry.read, f"read back{name}, graph and all")
    row.when = when
    return [row]


def write_row(phrases: Phrases, write: Event) -> Row:
    times = count(write.count, "time") if write.count > 1 else ""
    if write.flags & Wrote.STEP:
        how = "by the optimizer"
    else:
        how = f"by {CALLS.get(write.call, write.call)}" if write.call else "outside torch"
    return phrases.row("changed", write, ", ".join(filter(None, [times, how])))


def saving_gaps(phrases: Phrases, fault: Fault) -> list[str]:
    node = fault.conflicts[0].node
    if node < FIRST_TIME:
        return [
            "Its graph was built before recording began, or on another thread. Check that code too, to see the saving line."
        ]
    if phrases.trace.site_of(node) != NONE:
        return []
    nodes = phrases.trace.nodes[phrases.trace.nodes["site"] != NONE]
    index = int(nodes["time"].searchsorted(node))
    around = [phrases.place(int(nodes["site"][i])) if 0 <= i < len(nodes) else "" for i in (index - 1, index)]
    return [
        f"The saving operation was not seen. It ran between {around[0] or 'the start'} and {around[1] or 'the backward'}."
    ]


def unexplained(phrases: Phrases, fault: Fault, headline: str) -> Card:
    assert fault.backward is not None
    gap = (
        "The backward ran inside a compiled region or in C++, or the save was hidden there, so the tensor was not seen."
    )
    return Card(headline, "", [phrases.row("failed", fault.backward)], CAUSES["unknown"], gaps=[gap])
