"""Measures how many iterations of a loop are still alive in a graph."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from workbench.analysis.edges import weight_of
from workbench.analysis.run import Run
from workbench.trace.records import LEAKING_ITERATIONS, Snapshot
from workbench.trace.tables import NONE, Ints, Read, between


class Made(NamedTuple):
    """Nodes that were made in a loop."""

    nodes: Ints
    iterations: Ints
    """For each node, the number of its iteration."""

    @property
    def iteration_count(self) -> int:
        return len(np.unique(self.iterations))


class GraphSize(NamedTuple):
    nodes: int
    saved_bytes: int | None
    """None if the saved tensors of some nodes were not read."""


def loops_that_may_leak(run: Run) -> list[int]:
    """Return the loops that ran long enough and are no part of a forward pass: the training loop, and then the outer ones."""
    iterations = run.trace.turns[run.trace.turns["time"] >= run.notes.start]
    long_enough = np.unique(iterations["loop"][iterations["number"] >= LEAKING_ITERATIONS - 1]).tolist()
    candidates = [loop for loop in long_enough if _may_leak(run, loop)]
    headers = {run.notes.loops[loop].header for loop in candidates}
    # One loop statement is a loop of its own for each chain of calls that reaches it.
    spanned = {
        each.header for loop, each in enumerate(run.notes.loops) if each.header in headers and _is_spanned(run, loop)
    }
    candidates.sort(key=lambda loop: loop not in run.iterations.main_loops)
    return [loop for loop in candidates if run.notes.loops[loop].header not in spanned]


def _may_leak(run: Run, loop: int) -> bool:
    record = run.notes.loops[loop]
    is_users_own = run.notes.frames[record.header].user and not record.in_module
    backward_was_yet_to_come = run.notes.outcome in ("failed", "autograd_error")
    return loop in run.iterations.training_loops or (is_users_own and not backward_was_yet_to_come)


def _is_spanned(run: Run, loop: int) -> bool:
    """Return whether some backward went through several iterations, which makes the loop a part of the forward pass."""
    backwards = run.trace.backwards
    starts = run.iterations.turns(loop)["time"]
    begun = starts.searchsorted(backwards["time"]) - starts.searchsorted(backwards["oldest"])
    for row, count in zip(backwards[begun > 0], begun[begun > 0], strict=True):
        reached_into_loop = loop in run.trace.loops_at(run.trace.site_of(row["oldest"]))
        if reached_into_loop or (count > 1 and loop not in run.trace.loops_at(row["site"])):
            return True
    return False


def kept_alive_by(run: Run, roots: list[int], time: int) -> Ints:
    """Return the graph below some nodes. A freed node stands for its whole graph, which its own backward has used."""
    return np.fromiter(run.edges.below(roots, unless_freed_by=time), np.int64)


def made_in(run: Run, loop: int, nodes: Ints) -> Made:
    """Return those of the nodes that were made in a loop during this recording."""
    trace = run.trace
    rows = trace.nodes[np.isin(trace.node_ids, nodes[nodes >= trace.notes.start])]
    sites = [site for site in np.unique(rows["site"]).tolist() if loop in trace.loops_at(site)]
    made = rows["time"][np.isin(rows["site"], sites)]
    iterations = run.iterations.turns(loop)
    return Made(made, iterations["number"][iterations["time"].searchsorted(made) - 1])


def is_of_every_iteration(run: Run, loop: int, made: Made) -> bool:
    """Return whether the nodes come from a loop's first iterations on, with none left out. The very first may only set up."""
    numbers = np.unique(made.iterations)
    turns = run.iterations.turns(loop)
    beginnings = turns["number"][turns["first"] != 0]
    is_from_the_start = np.isin([numbers[0], numbers[0] - 1], beginnings).any()
    return bool(is_from_the_start and numbers[-1] - numbers[0] + 1 == len(numbers))


def has_grown_enough(run: Run, snapshot: Snapshot, made: Made) -> bool:
    """A snapshot in the middle of a loop is taken as its tenth iteration begins, and so has seen one fewer."""
    is_last = snapshot is run.notes.snapshots[-1]
    return made.iteration_count >= (LEAKING_ITERATIONS if is_last else LEAKING_ITERATIONS - 1)


def is_let_go(run: Run, loop: int, made: Made, time: int, later: Snapshot, alive_then: Ints) -> bool:
    """Return whether a later snapshot, in the same run of the loop, shows that some of the older iterations have died."""
    turns = between(run.iterations.turns(loop), time, later.time)
    if turns["first"].any():
        return False
    kept = np.unique(made.iterations)
    older = kept[: len(kept) // 2]
    return not np.isin(older, made.iterations[np.isin(made.nodes, alive_then)]).all()


def repeats_weights(run: Run, loop: int, made: Made) -> bool:
    """False for a loop over the layers of a model, in which each iteration has parameters of its own."""
    if loop in run.iterations.training_loops:
        return True
    edges = run.trace.edges
    to_leaves = edges[np.isin(edges["time"], made.nodes) & (edges["input"] < 0)].tolist()
    uses = {
        (leaf, int(made.iterations[made.nodes.searchsorted(node)]))
        for node, leaf in to_leaves
        if weight_of(leaf) is not None
    }
    return not uses or len({leaf for leaf, _ in uses}) < len(uses)


def size_of(run: Run, loop: int, held: list[int], time: int) -> GraphSize:
    """Return how much of a loop's graph some nodes keep alive."""
    trace = run.trace
    made = made_in(run, loop, np.fromiter(run.edges.below(held), np.int64))
    rows = trace.nodes[np.isin(trace.node_ids, made.nodes)]
    not_freed = rows[(rows["freed"] == 0) | (rows["freed"] > time)]
    if not (not_freed["read"] & Read.SAVES).all():
        return GraphSize(len(made.nodes), None)
    saves = trace.saves[np.isin(trace.saves["time"], not_freed["time"]) & (trace.saves["weight"] == NONE)]
    sizes: dict[int, int] = defaultdict(int)
    for storage, layout in saves[["storage", "layout"]].tolist():
        sizes[storage] = max(sizes[storage], run.notes.layouts[layout].nbytes)
    return GraphSize(len(made.nodes), sum(sizes.values()))
