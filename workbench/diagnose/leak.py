"""Graphs that pile up from one turn of a loop to the next, with no backward to use them."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from workbench.diagnose.fault import Event, Fault, Growth
from workbench.graph.edges import weight_of
from workbench.graph.run import Run
from workbench.syntax.code import Program
from workbench.syntax.stores import find_store
from workbench.trace.records import Census, Holder
from workbench.trace.tables import NONE, Ints

LEAST_TURNS = 10


def find(run: Run, program: Program) -> Iterator[Fault]:
    if not run.notes.censuses:
        return
    turns = run.trace.turns[run.trace.turns["time"] >= run.notes.start]
    long_enough = np.unique(turns["loop"][turns["number"] >= LEAST_TURNS - 1]).tolist()
    loops = [loop for loop in long_enough if _may_leak(run, loop)]
    found: dict[object, Fault] = {}
    alive = {census.time: _alive(run, census.nodes, census.time) for census in run.notes.censuses if loops}
    claimed: set[int] = set()
    for loop in loops:  # outer loops come first
        for census in _growing(run, loop, alive):
            for fault in _faults(run, program, loop, census):
                assert fault.growth
                store = fault.growth.store
                if store or claimed.isdisjoint(fault.growth.held):
                    found.setdefault(store.statement if store else None, fault)
                claimed.update(fault.growth.held)
    yield from (fault for place, fault in found.items() if place or len(found) == 1)


def _may_leak(run: Run, loop: int) -> bool:
    record, trains = run.notes.loops[loop], loop in run.iterations.training_loops
    if not trains and (record.in_module or not run.notes.frames[record.header].user):
        return False
    if not trains and run.notes.outcome in ("failed", "autograd_error"):  # its backward may have been yet to come
        return False
    alike = (other for other, theirs in enumerate(run.notes.loops) if theirs.header == record.header)
    return not any(_is_spanned(run, other) for other in alike)


def _is_spanned(run: Run, loop: int) -> bool:
    """Whether some backward went through several turns, which makes the loop a part of the forward pass."""
    backwards, starts = run.trace.backwards, run.iterations.turns(loop)["time"]
    begun = starts.searchsorted(backwards["time"]) - starts.searchsorted(backwards["oldest"])
    for row, count in zip(backwards[begun > 0], begun[begun > 0], strict=True):
        from_inside = loop in run.trace.loops_at(run.trace.site_of(row["oldest"]))
        if from_inside or (count > 1 and loop not in run.trace.loops_at(row["site"])):
            return True
    return False


def _alive(run: Run, roots: tuple[int, ...] | list[int], time: int) -> Ints:
    """A freed node stands for its whole graph, which a backward in its own turn has used."""
    return np.fromiter(run.edges.below(roots, unless_freed_by=time), np.int64)


def _turns_of(run: Run, loop: int, nodes: Ints) -> tuple[Ints, Ints]:
    """Those of the nodes that were made in a loop during this recording, and the number of each one's turn."""
    trace, turns = run.trace, run.iterations.turns(loop)
    inside = np.array([loop in site.loops for site in trace.notes.sites] + [False])
    rows = trace.nodes[np.isin(trace.node_ids, nodes[nodes >= trace.notes.start])]
    made = rows["time"][inside[rows["site"]]]
    return made, turns["number"][turns["time"].searchsorted(made) - 1]


def _least(run: Run, census: Census) -> int:
    """A census in the middle of a loop is taken as its tenth turn begins."""
    return LEAST_TURNS - (census is not run.notes.censuses[-1])


def _growing(run: Run, loop: int, alive: dict[int, Ints]) -> list[Census]:
    """The censuses that show growth, the last first. None if the last shows that old turns were let go."""
    found: list[Census] = []
    for census in reversed(run.notes.censuses):
        numbers = np.unique(_turns_of(run, loop, alive[census.time])[1])
        turns = run.iterations.turns(loop)
        firsts = turns[(turns["first"] == 1) & (turns["time"] < census.time)]["number"]
        if len(numbers) >= _least(run, census) and len(firsts):
            if numbers[0] - firsts[-1] > numbers[-1] - numbers[0]:
                return found
            found.append(census)
    return found


def _faults(run: Run, program: Program, loop: int, census: Census) -> Iterator[Fault]:
    groups: dict[str, list[tuple[int, Holder]]] = defaultdict(list)
    for node, holder in census.holders:
        groups[holder.general_name].append((node, holder))
    bounded = {node for node, holder in census.holders if any(kind == "window" for _, kind in holder.steps)}
    unnamed = [node for node in census.nodes if node not in bounded]
    told: set[int] = set()
    # Containers first: a variable that merely holds the newest node of the same graph is not another leak.
    for name, members in [*sorted(groups.items(), key=lambda group: -len(group[1])), ("", [])]:
        held = [node for node, _ in members if node not in bounded] if name else unnamed
        alive = _alive(run, held, census.time)
        made, numbers = _turns_of(run, loop, alive)
        turns = len(np.unique(numbers))
        if turns < _least(run, census) or not _repeats_weights(run, loop, made, numbers):
            continue
        if name and (told.issuperset(held) or not np.isin(held, made).any()):
            continue
        told.update(alive.tolist())
        holders = [holder for _, holder in members]
        newest = max((node for node in held if node in made), default=int(made.max()))
        site = run.trace.site_of(newest)
        nodes, nbytes = _size(run, loop, held, census.time)
        store = find_store(program, holders[-1:], site)
        callers = [spot.statement for spot in program.spots(site) if spot.depth < run.notes.loops[loop].depth]
        if store and store.statement in callers and not _is_comprehension(run, loop):
            store = None  # it only receives what has piled up
        trains = loop in run.iterations.training_loops
        growth = Growth(loop, turns, nodes / turns, nbytes / turns, Event(site, newest), store, held, holders, trains)
        yield Fault("leak", census.time, names=[name] if name else [], growth=growth)


def _is_comprehension(run: Run, loop: int) -> bool:
    return run.notes.frames[run.notes.loops[loop].header].function.endswith(("comp>", "<genexpr>"))


def _repeats_weights(run: Run, loop: int, made: Ints, numbers: Ints) -> bool:
    """False for a loop over the layers of a model, in which each turn has parameters of its own."""
    if loop in run.iterations.training_loops:
        return True
    edges = run.trace.edges[np.isin(run.trace.edges["time"], made) & (run.trace.edges["input"] < 0)]
    uses = {
        (leaf, int(numbers[made.searchsorted(node)])) for node, leaf in edges.tolist() if weight_of(leaf) is not None
    }
    return not uses or len({leaf for leaf, _ in uses}) < len(uses)


def _size(run: Run, loop: int, held: list[int], time: int) -> tuple[int, int]:
    """The nodes that are kept alive, and the bytes of the tensors that they still have saved."""
    made, _ = _turns_of(run, loop, np.fromiter(run.edges.below(held), np.int64))
    rows = run.trace.nodes[np.isin(run.trace.node_ids, made)]
    whole = rows["time"][(rows["freed"] == 0) | (rows["freed"] > time)]
    saves = run.trace.saves[np.isin(run.trace.saves["time"], whole) & (run.trace.saves["weight"] == NONE)]
    sizes = {storage: run.notes.layouts[layout].nbytes for storage, layout in saves[["storage", "layout"]].tolist()}
    return len(made), sum(sizes.values())
