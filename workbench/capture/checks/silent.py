"""Catches the changes to saved tensors that PyTorch's version check does not.

Comparing every saved tensor would cost a quarter of the run. So nothing is done until a write comes that could slip by
the check, or memory is found to be shared with NumPy. Only then are the saves that still wait for a backward indexed by
their storage, and only the memory at risk is copied.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor
from torch.nn import Parameter

from workbench.capture import compat
from workbench.capture.compat import AccumulateGrad, Node
from workbench.capture.live.frontier import Frontier
from workbench.capture.live.hidden import HiddenSaves
from workbench.capture.live.memory import Geometry, Watch, geometry_of, is_foreign
from workbench.capture.live.nodes import Nodes
from workbench.capture.live.saves import saves_of
from workbench.capture.log import Log
from workbench.trace.records import Change, Route
from workbench.trace.tables import NONE


@dataclass(slots=True, eq=False)
class Pending:
    """A save that waits for its backward."""

    node: int
    slot: str
    route: str
    storage: int
    geometry: Geometry
    layout: int
    identity: int = 0
    watch: Watch | None = None


class SilentWrites:
    def __init__(self, log: Log, nodes: Nodes, frontier: Frontier, hidden: HiddenSaves) -> None:
        self._log = log
        self._nodes = nodes
        self._frontier = frontier
        self._hidden = hidden
        self.unchecked_saves = False
        """Hooks, a custom function or a checkpoint has been seen, so that even a versioned write may be silent."""
        self.unsafe_views = False
        self.handed_out: dict[int, int] = {}
        """Storages that went to NumPy or DLPack, with the site."""
        self.exposed: dict[Watch, None] = {}
        self.watched: defaultdict[int, list[Pending]] = defaultdict(list)
        self._by_node: dict[int, list[Pending]] = {}
        self._by_storage: defaultdict[int, dict[Pending, None]] = defaultdict(dict)
        self._indexed_until = 0
        self._load = 0
        self._prune_at = 0

    def index(self, operands: Iterable[Tensor] = ()) -> None:
        """Add the saves of the nodes that were made since the last time."""
        if self._load > self._prune_at:
            self.prune()
        tensors = [*self._frontier.tensors_since(self._indexed_until), *operands]
        self._indexed_until = self._log.now()
        stack = [node for tensor in tensors if (node := compat.node_of(tensor)) is not None]
        while stack:
            node = stack.pop()
            this = self._nodes.identify(node)
            if this not in self._by_node and not self._nodes.freed_by(this):
                self._by_node[this] = list(self._pending_of(node, this))
                self._load += 1
                for pending in self._by_node[this]:
                    self._by_storage[pending.storage][pending] = None
                stack += [below for below, _ in node.next_functions if below and type(below) is not AccumulateGrad]

    def _pending_of(self, node: Node, this: int) -> Iterator[Pending]:
        for slot, _, tensor, route in saves_of(node):
            storage = compat.storage_of(tensor)
            if storage and (geometry := geometry_of(tensor)):
                pending = Pending(this, slot, route, storage, geometry, self._log.layout(tensor), tensor._cdata)
                if self.is_exposed(tensor):
                    self._expose(self._watch(pending, tensor, {}), storage, self._nodes.site_of(this))
                yield pending
        for entry in self._hidden.by_node.get(this, ()):
            if entry.geometry:
                yield Pending(this, entry.slot, entry.route, entry.storage, entry.geometry, entry.layout)

    def is_exposed(self, tensor: Tensor) -> bool:
        """Weights that were mapped from a file look like NumPy's memory, so they count only once handed out."""
        if self.handed_out and compat.storage_of(tensor) in self.handed_out:
            return True
        return not (tensor.requires_grad or isinstance(compat.base_of(tensor), Parameter)) and is_foreign(tensor)

    def _watch(self, pending: Pending, tensor: Tensor, shared: dict[Geometry, Watch], copy: bool = True) -> Watch:
        if pending.watch is None:
            if pending.geometry not in shared:
                shared[pending.geometry] = Watch(tensor, pending.geometry, copy)
                self._load += 1 + shared[pending.geometry].nbytes // 2_048
            pending.watch = shared[pending.geometry]
            self.watched[pending.node].append(pending)
        return pending.watch

    def _expose(self, watch: Watch, storage: int, site: int) -> None:
        if watch not in self.exposed:
            watch.exposed, watch.checked_at = self.handed_out.get(storage, NONE), site
            self.exposed[watch] = None

    def _at_risk(self, tensor: Tensor, storage: int, versioned: bool) -> list[Pending]:
        waiting = self._by_storage.get(storage)
        written = geometry_of(tensor) if waiting else None
        if not waiting or not written:
            return []
        return [
            pending for pending in waiting if (pending.route or not versioned) and pending.geometry.overlaps(written)
        ]

    def before_write(self, tensor: Tensor, storage: int, versioned: bool, operands: list[Tensor]) -> list[Watch]:
        """Copy the saved memory that a write is about to touch. `versioned` means that it surely moves the version."""
        if versioned and not self.unchecked_saves and not self.unsafe_views:
            return []
        self.index(operands)
        shared: dict[Geometry, Watch] = {}
        at_risk = self._at_risk(tensor, storage, versioned and not self.unsafe_views)
        return list(dict.fromkeys(self._watch(pending, tensor, shared) for pending in at_risk))

    def after_step(self, stepped: list[tuple[Tensor, bool]], time: int, site: int, name: str) -> None:
        """An optimizer has written to these parameters, each with or without moving its version."""
        self.index()
        for tensor, versioned in stepped:
            shared: dict[Geometry, Watch] = {}
            at_risk = self._at_risk(tensor, compat.storage_of(tensor), versioned)
            for watch in {self._watch(pending, tensor, shared, copy=False) for pending in at_risk}:
                watch.assumed = True
                watch.poll()
                watch.note(Change(time, site, name), "fused")

    def before_replacing(self, tensor: Tensor) -> list[Pending]:
        """`tensor.data = ...` changes the saves of this very tensor, while views of it keep the old memory."""
        self.index([tensor])
        waiting = [p for p in self._by_storage.get(compat.storage_of(tensor), ()) if p.identity == tensor._cdata]
        shared: dict[Geometry, Watch] = {}
        for pending in waiting:
            self._watch(pending, tensor, shared)
        return waiting

    def after_replacing(self, waiting: list[Pending], tensor: Tensor) -> list[Watch]:
        storage, geometry = compat.storage_of(tensor), geometry_of(tensor) if waiting else None
        if geometry is None:
            return []
        for pending in waiting:
            del self._by_storage[pending.storage][pending]
            pending.storage, pending.geometry = storage, geometry
            self._by_storage[storage][pending] = None
        watches = list(dict.fromkeys(pending.watch for pending in waiting if pending.watch))
        for watch in watches:
            watch.move(tensor, geometry)
        return watches

    def hand_out(self, tensor: Tensor, site: int) -> None:
        """From now on this memory can change without any call to torch."""
        if storage := compat.storage_of(tensor):
            self.handed_out.pop(storage, None)
            self.handed_out[storage] = site
            if len(self.handed_out) > 256:
                del self.handed_out[next(iter(self.handed_out))]
            self.index()
            shared: dict[Geometry, Watch] = {}
            for pending in self._by_storage.get(storage, ()):
                self._expose(self._watch(pending, tensor, shared), storage, site)

    def settle(self, watches: Iterable[Watch], change: Change, route: Route) -> None:
        for watch in watches:
            if watch.poll():
                watch.note(change, route)

    def look(self, watches: Iterable[Watch], site: int) -> None:
        """Look for changes made behind torch's back, which can only be placed between the last look and this one."""
        for watch in watches:
            if watch.poll():
                watch.note(Change(self._log.now(), site, "", since=watch.checked_at), "numpy")
            watch.checked_at = site

    def forget(self, nodes: Iterable[int]) -> None:
        """Drop the saves of nodes that are freed or gone."""
        if not self._by_node:
            return
        for node in nodes:
            for pending in self._by_node.pop(node, ()):
                waiting = self._by_storage[pending.storage]
                del waiting[pending]
                if not waiting:
                    del self._by_storage[pending.storage]
            self.watched.pop(node, None)
        needed = {pending.watch for waiting in self.watched.values() for pending in waiting}
        self.exposed = {watch: None for watch in self.exposed if watch in needed}
        if not self._by_node:
            self._load = 0

    def prune(self) -> None:
        """Nodes die unannounced. Looking for the living whenever the index has doubled keeps the cost linear."""
        if self._by_node:
            alive = set(self._nodes.walk(self._frontier.roots(), whole=True).ids.values())
            self.forget([node for node in self._by_node if node not in alive])
        self._load = len(self._by_node) + len(self.watched)
        self._prune_at = 2 * self._load + 4_096
