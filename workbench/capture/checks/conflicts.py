"""Examines a graph whose backward has failed, or is about to read changed memory, while it is still alive."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from workbench.capture import compat
from workbench.capture.checks import formulas
from workbench.capture.checks.silent import Pending, SilentWrites
from workbench.capture.compat import AccumulateGrad, CopySlices, Node
from workbench.capture.live.hidden import Hidden, HiddenSaves
from workbench.capture.live.nodes import Nodes, Walk
from workbench.capture.live.saves import is_freed, saves_of
from workbench.capture.live.weights import Weights
from workbench.capture.log import Log
from workbench.capture.program.scopes import Scopes
from workbench.trace.records import Conflict
from workbench.trace.tables import FIRST_TIME, NONE, Rows, Wrote

_BACKWARDS_PER_SITE = 3
"""A loop that goes wrong in every iteration has told all that it can by then."""


@dataclass
class Reach:
    """What one backward runs. Do not keep one: it holds the graph."""

    time: int
    walk: Walk
    targets: set[Node] | None
    """With `inputs=`: the nodes whose gradients are asked for, and every node that leads to one."""
    runs: dict[Node, int]

    def needed_by(self, node: Node, slot: str) -> tuple[int, ...]:
        below = [node.next_functions[position][0] for position in formulas.readers(node, slot)]
        return tuple(self.walk.ids[other] for other in below if self.targets is None or other in self.targets)


def reach_of(time: int, walk: Walk, inputs: list[Node] | None) -> Reach:
    if inputs is None:
        return Reach(time, walk, None, walk.ids)
    above = defaultdict(list)
    for node in walk.ids:
        for below, _ in node.next_functions:
            above[below].append(node)
    runs: dict[Node, int] = {}
    stack = list(inputs)
    while stack:
        for node in above.pop(stack.pop(), ()):
            runs[node] = walk.ids[node]
            stack.append(node)
    return Reach(time, walk, {*runs, *inputs}, runs)


class Conflicts:
    def __init__(self, log: Log, nodes: Nodes, weights: Weights, hidden: HiddenSaves, silent: SilentWrites) -> None:
        self._log = log
        self._nodes = nodes
        self._weights = weights
        self._hidden = hidden
        self._silent = silent
        self._told: Counter[int] = Counter()

    def restart(self) -> None:
        self._told.clear()

    def keep(self, conflicts: list[Conflict], reach: Reach) -> None:
        sites = {self._nodes.site_of(conflict.node) for conflict in conflicts}
        if any(self._told[site] < _BACKWARDS_PER_SITE for site in sites):
            self._told.update(sites)
            self._log.notes.conflicts += conflicts
            self._log.pinned.update(reach.walk.ids.values(), (reach.time,))
            self._log.pinned.update(change.time for conflict in conflicts for change in conflict.changes)
        elif conflicts:
            self._log.notes.repeated_conflicts += 1

    def after_failure(self, reach: Reach, freed_before: set[int], scopes: Scopes) -> list[Conflict]:
        """Every save that this backward failed on, or would have failed on next."""
        found: list[Conflict] = []
        for node, this in reach.runs.items():
            if type(node) is AccumulateGrad:
                continue
            if this in freed_before or self._nodes.freed_by(this):
                if type(node) is CopySlices or is_freed(node):
                    found.append(Conflict("freed", reach.time, this))
            elif compat.saved_slots(node):
                found += self._stale(node, this, reach, scopes)
        return found + list(self._hidden_stale(reach, scopes, "" if found else "checkpoint"))

    def _stale(self, node: Node, this: int, reach: Reach, scopes: Scopes) -> Iterator[Conflict]:
        saves = [save for save in saves_of(node) if not save.route and compat.version_of(save.tensor) > 0]
        verdicts = {slot: compat.STALE_ERROR in compat.unpack_error(node, slot) for slot in {s.slot for s in saves}}
        for slot, position, tensor, _ in saves:
            storage = compat.storage_of(tensor)
            stale = verdicts[slot] and compat.is_stale_item(node, slot, position)
            if stale or (stale is None and self._written_since(storage, this)):
                self._nodes.log_saves(node, this, reach.time)
                yield Conflict(
                    "stale",
                    reach.time,
                    this,
                    slot,
                    storage,
                    self._weights.find(tensor, storage),
                    self._log.layout(tensor),
                    compat.version_of(tensor),
                    scopes.of_storage(storage),
                    tensor._is_view(),
                    reach.needed_by(node, slot),
                )

    def _written_since(self, storage: int, node: int) -> bool:
        writes = self._log.table("writes")
        later = writes[(writes["storage"] == storage) & (writes["last"] > node)]
        if node < FIRST_TIME:
            return True
        stack = self._log.notes.sites[self._nodes.site_of(node)].frames
        # A custom function saves at the end of its forward, after its own writes.
        return any(self._log.notes.sites[site].frames[: len(stack)] != stack for site in set(later["site"].tolist()))

    def _hidden_stale(self, reach: Reach, scopes: Scopes, also_route: str) -> Iterator[Conflict]:
        """Hidden saves cannot be asked for their version, so the log of writes answers for them."""
        if not self._hidden.by_node:
            return
        writes = self._log.table("writes")
        latest = {int(row["storage"]): row for row in writes[writes["flags"] & Wrote.UNVERSIONED == 0]}
        for node, this in reach.runs.items():
            for entry in self._hidden.by_node.get(this, ()):
                if entry.route in ("", also_route) and _outdates(write := latest.get(entry.storage), entry):
                    assert write is not None
                    yield Conflict(
                        "stale",
                        reach.time,
                        this,
                        entry.slot,
                        entry.storage,
                        entry.weight,
                        entry.layout,
                        int(write["after"]),
                        scopes.of_storage(entry.storage),
                        needed_by=reach.needed_by(node, entry.slot),
                    )

    def before_run(self, reach: Reach, site: int, scopes: Scopes) -> list[Conflict]:
        """The saves whose memory is no longer what was saved. They count only if the backward goes through."""
        watched = self._silent.watched
        waiting = [(node, pending) for node, this in reach.runs.items() for pending in watched.get(this, ())]
        watches = dict.fromkeys(pending.watch for _, pending in waiting if pending.watch)
        self._silent.look([watch for watch in watches if watch in self._silent.exposed], site)
        changed = {watch for watch in watches if watch.differs()}
        return [
            self._silent_conflict(pending, reach.time, needed_by, scopes)
            for node, pending in waiting
            if pending.watch in changed and (needed_by := reach.needed_by(node, pending.slot))
        ]

    def _silent_conflict(self, pending: Pending, time: int, needed_by: tuple[int, ...], scopes: Scopes) -> Conflict:
        watch = pending.watch
        assert watch is not None
        repeated = self._told[self._nodes.site_of(pending.node)] >= _BACKWARDS_PER_SITE
        return Conflict(
            "silent",
            time,
            pending.node,
            pending.slot,
            pending.storage,
            self._weights.at(pending.storage, pending.geometry.start // pending.geometry.shape[-1]),
            pending.layout,
            names=() if repeated else scopes.of_storage(pending.storage),
            needed_by=needed_by,
            route=pending.route or watch.route,  # type: ignore[arg-type]
            changes=tuple(watch.changes),
            exposed=watch.exposed if watch.route == "numpy" else NONE,
        )


def _outdates(write: Rows | None, entry: Hidden) -> bool:
    return write is not None and bool(write["last"] >= entry.since and write["after"] > entry.version)
