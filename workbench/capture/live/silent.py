"""Catches the changes to saved tensors that PyTorch's version check does not.

Comparing every saved tensor would cost a quarter of the run. So nothing is done until a write comes that could slip by
the check, or memory is found to be shared with NumPy. Only then are the saves that still wait for a backward indexed by
their memory, and only the memory at risk is copied.
"""

from collections import defaultdict
from collections.abc import Iterable

from torch import Tensor
from torch.nn import Parameter

from workbench.capture import compat
from workbench.capture.compat import AccumulateGrad, Node
from workbench.capture.live.hidden_saves import HiddenSaves
from workbench.capture.live.memory import geometry_of, geometry_of_item, may_be_shared
from workbench.capture.live.nodes import Nodes
from workbench.capture.live.operand_copies import OperandCopies, OperandCopy, copy_of
from workbench.capture.live.regions import PendingSave, Region, Regions, SaveGroup
from workbench.capture.live.saves import saves_of
from workbench.capture.live.tensors import Bookmark, LiveTensors
from workbench.capture.live.watch import Watch
from workbench.capture.log import Log
from workbench.capture.program.stacks import Stacks
from workbench.trace.records import Change
from workbench.trace.tables import FIRST_TIME, NONE, node_id

_MAX_SHARED_STORAGES = 256
_BYTES_FOR_A_NODE = 2_048
"""Roughly what the index holds for one node."""
_FIRST_PRUNING = 8 << 20
_TRACED_BYTES = 100_000_000
"""How much the line tracer compares after a new site has shared or saved such memory, or a change has come without its line."""
_MAX_NODES_OF_A_COPY = 32


class SilentWrites:
    def __init__(self, log: Log, stacks: Stacks, nodes: Nodes, live_tensors: LiveTensors, hidden: HiddenSaves) -> None:
        self._log = log
        self._stacks = stacks
        self._nodes = nodes
        self._live_tensors = live_tensors
        self._hidden = hidden
        self.unchecked_saves = False
        """Hooks, a custom function or a checkpoint has been seen, so that even a versioned write may be silent."""
        self.unsafe_views = False
        self.shared_at: dict[int, int] = {}
        """Storages that went to NumPy or DLPack, with the site."""
        self._reserved: dict[int, compat.WeakStorage] = {}
        """Keeps the addresses of those from going to other storages, which would then be taken for them."""
        self.exposed: dict[Watch, Region] = {}
        """The saved memory that can change without any call to torch."""
        self.watched: defaultdict[int, list[PendingSave]] = defaultdict(list)
        """For each node, its saves that have a baseline."""
        self.copies = OperandCopies()
        self.bytes_to_trace = 0
        """Once these are used up, shared operands are only copied, and a change is placed between two lines."""
        self.statistics_were_saved = False
        self._traced_sites: set[int] = set()
        self._by_node: dict[int, list[PendingSave]] = {}
        self._regions = Regions()
        self._indexed = Bookmark()
        self._nbytes = 0
        self._prune_at = 0

    def trace_again(self) -> None:
        """Follow shared memory line by line again, wherever it is saved."""
        self.bytes_to_trace = _TRACED_BYTES

    def _trace_if_new(self, site: int) -> None:
        if site not in self._traced_sites:
            self._traced_sites.add(site)
            self.trace_again()

    def after_call_on_shared(self, operands: list[Tensor], nodes_made: int, site: int) -> None:
        """Note that the call which made the newest nodes may have saved these operands, which another library shares."""
        self._trace_if_new(site)
        if not self.copy_operands(operands, nodes_made):
            self.index(site)

    def copy_operands(self, operands: list[Tensor], nodes_made: int) -> bool:
        """Keep the bytes of a call's shared operands for its nodes. Return False if they have to be watched instead."""
        if self.bytes_to_trace > 0 or nodes_made > _MAX_NODES_OF_A_COPY:
            return False
        copies = [copy for operand in operands if (copy := copy_of(operand))]
        if not copies or len(copies) < len(operands):
            return False
        if self.copies.needs_pruning():
            self.prune()
        end = node_id(self._log.nodes_made())
        self.copies.add(range(end - nodes_made * FIRST_TIME, end, FIRST_TIME), copies)
        return True

    def compare_copies(self, nodes: dict[Node, int], site: int) -> None:
        """Index those nodes of a backward whose operands are no longer as they were copied."""
        if changed := self.copies.changed_among(nodes.values()):
            self._index_below([node for node, own_id in nodes.items() if own_id in changed], site)

    def index(self, site: int, operands: Iterable[Tensor] = ()) -> None:
        """Add the saves of the nodes that were made since the last time. The program stands at `site`."""
        if self._nbytes > self._prune_at:
            self.prune()
        tensors = [*self._live_tensors.tensors_since(self._indexed), *operands]
        self._index_below([node for tensor in tensors if (node := compat.node_of(tensor)) is not None], site)

    def _index_below(self, stack: list[Node], site: int) -> None:
        while stack:
            node = stack.pop()
            own_id = self._nodes.identify(node)
            if own_id not in self._by_node and not self._nodes.freed_by(own_id):
                self._index_node(node, own_id)
                for copy in self.copies.by_node.pop(own_id, ()):
                    self._go_back_to_copy(own_id, copy, site)
                stack += [below for below, _ in node.next_functions if below and type(below) is not AccumulateGrad]

    def _index_node(self, node: Node, own_id: int) -> None:
        self._by_node[own_id] = []
        self._nbytes += _BYTES_FOR_A_NODE
        for slot, _, tensor, route in saves_of(node):
            storage = compat.storage_of(tensor)
            if storage and (geometry := geometry_of(tensor)):
                region = self._regions.at(storage, geometry, SaveGroup(is_checked=not route))
                self._add(
                    PendingSave(own_id, slot, route, self._log.layout(tensor), compat.identity_of(tensor), region)
                )
                if self.is_exposed(tensor):
                    self._expose(region, compat.WeakStorage(tensor), self._nodes.site_of(own_id))
        for hidden in self._hidden.by_node.get(own_id, ()):
            if hidden.geometry:
                region = self._regions.at(hidden.storage, hidden.geometry, SaveGroup(is_checked=not hidden.route))
                self._add(PendingSave(own_id, hidden.slot, hidden.route, hidden.layout, 0, region))
                if hidden.storage in self.shared_at:
                    self._expose(region, hidden.weak_storage, self._nodes.site_of(own_id))

    def _go_back_to_copy(self, node: int, copy: OperandCopy, site: int) -> None:
        """Have a node's saves compared with an operand as it was at the call, and not as it is now."""
        for save in self._by_node[node]:
            region = save.region
            if region.watch is not None and save.baseline is not None and copy.covers(region.storage, region.geometry):
                change = Change(self._log.now(), site, "", since=self._nodes.site_of(node))
                save.baseline = region.watch.baseline_from_copy(copy.bits_of(region.geometry), change) or save.baseline

    def _add(self, save: PendingSave) -> None:
        self._by_node[save.node].append(save)
        save.region.saves[save] = None
        save.region.without_baseline[save] = None

    def _remove_from_region(self, save: PendingSave) -> None:
        region = save.region
        del region.saves[save]
        region.without_baseline.pop(save, None)
        if not region.saves:
            self._regions.remove(region)
            if region.watch:
                self.exposed.pop(region.watch, None)

    def drop_dead_memory(self) -> None:
        """Stop watching the exposed memory that is gone, as it is when a graph dies without a backward."""
        for watch in [watch for watch in self.exposed if watch.weak_storage.expired()]:
            del self.exposed[watch]

    def is_exposed(self, tensor: Tensor) -> bool:
        """Return whether another library can write to the tensor.

        Weights that were mapped from a file look like NumPy's memory, so they count only once they are handed out.
        """
        if self.shared_at and compat.storage_of(tensor) in self.shared_at:
            return True
        return not tensor.requires_grad and may_be_shared(tensor) and not isinstance(compat.base_of(tensor), Parameter)

    def _watch(self, region: Region, weak_storage: compat.WeakStorage, site: int, copy: bool = True) -> Watch:
        """Give each of the region's saves a baseline, and return its watch. The program stands at `site`."""
        if region.watch is None:
            region.watch = Watch(weak_storage, region.geometry)
        watch = region.watch
        if not region.without_baseline:
            return watch
        if watch in self.exposed:
            self._catch_up(watch, site)
        elif copy:
            watch.read()
        baseline = watch.baseline(copy)
        self._nbytes += watch.nbytes
        for save in region.without_baseline:
            save.baseline = baseline
            self.watched[save.node].append(save)
        region.without_baseline.clear()
        return watch

    def _catch_up(self, watch: Watch, site: int) -> None:
        """Note what another library has changed so far, which concerns the earlier saves and not the next one."""
        if self._stacks.tracer:  # the memory was compared as the running line began
            watch.note_if_changed(Change(self._log.now(), site, ""), "numpy")
            watch.checked_at = site
        else:
            self.check_between_sites([watch], site)

    def _expose(self, region: Region, weak_storage: compat.WeakStorage, site: int) -> None:
        watch = self._watch(region, weak_storage, site)
        if watch not in self.exposed:
            watch.exposed_at = self.shared_at.get(region.storage, NONE)
            watch.checked_at = site
            self.exposed[watch] = region

    def _at_risk(self, tensor: Tensor, storage: int, versioned: bool, item: object = ...) -> list[Region]:
        """Return the regions that a write to `tensor[item]` could change unnoticed."""
        if storage not in self._regions:
            return []
        written = geometry_of_item(tensor, item)
        if written is None:
            return []
        touched = self._regions.touched_by(storage, written)
        return [region for region in touched if not (versioned and region.group.is_checked)]

    def before_write(
        self, tensor: Tensor, item: object, storage: int, versioned: bool, operands: list[Tensor], site: int
    ) -> list[Watch]:
        """Copy the saved memory that a write to `tensor[item]` is about to touch.

        `versioned` means that the write surely moves the version.
        """
        if versioned and not self.unchecked_saves and not self.unsafe_views:
            return []
        self.index(site, operands)
        at_risk = self._at_risk(tensor, storage, versioned and not self.unsafe_views, item)
        return [self._watch(region, compat.WeakStorage(tensor), site) for region in at_risk]

    def after_step(self, tensor: Tensor, versioned: bool, step: Change) -> None:
        """Note that an optimizer has written to a parameter. Call `index` first."""
        for region in self._at_risk(tensor, compat.storage_of(tensor), versioned):
            self._watch(region, compat.WeakStorage(tensor), step.site, copy=False).note_step(step)

    def before_replacing(self, tensor: Tensor, site: int) -> list[Region]:
        """Return the regions that `tensor.data = ...` will move: saves of this very tensor, and not of its views."""
        self.index(site, [tensor])
        storage = compat.storage_of(tensor)
        identity = compat.identity_of(tensor)
        for region in self._regions.in_storage(storage):
            if not region.group.follows:
                self._set_apart(region, tensor, site)
        return [region for region in self._regions.in_storage(storage) if region.group.follows == identity]

    def _set_apart(self, shared: Region, tensor: Tensor, site: int) -> None:
        """Move the saves of this very tensor out of a region, into one that follows the tensor."""
        saves = [save for save in shared.saves if save.identity == compat.identity_of(tensor)]
        if not saves:
            return
        weak_storage = compat.WeakStorage(tensor)
        own = self._regions.at(
            shared.storage, shared.geometry, shared.group._replace(follows=compat.identity_of(tensor))
        )
        watch = self._watch(own, weak_storage, site)
        watch.read()
        if self._watch(shared, weak_storage, site) in self.exposed:
            self._expose(own, weak_storage, site)
        for save in saves:
            assert save.baseline is not None
            self._remove_from_region(save)
            save.region = own
            save.baseline = watch.take_over(save.baseline)
            own.saves[save] = None

    def after_replacing(self, regions: list[Region], tensor: Tensor, change: Change) -> None:
        """Point the regions from `before_replacing` at the tensor's new memory, and compare that with the old."""
        geometry = geometry_of(tensor) if regions else None
        if geometry is None:
            return
        for region in regions:
            assert region.watch is not None
            self._regions.move(region, compat.storage_of(tensor), geometry)
            region.watch.weak_storage = compat.WeakStorage(tensor)
            region.watch.geometry = geometry
            region.watch.note_if_changed(change, "data")

    def note_shared(self, tensor: Tensor, site: int) -> None:
        """Note that from now on this memory can change without any call to torch."""
        storage = compat.storage_of(tensor)
        if not storage:
            return
        self._trace_if_new(site)
        is_first_time = self.shared_at.pop(storage, None) is None
        self.shared_at[storage] = site
        self._reserved[storage] = compat.WeakStorage(tensor)
        if len(self.shared_at) > _MAX_SHARED_STORAGES:
            oldest = next(iter(self.shared_at))
            del self.shared_at[oldest], self._reserved[oldest]
        self.index(site)
        if is_first_time:  # later saves are exposed as they are indexed
            for region in self._regions.in_storage(storage):
                self._expose(region, compat.WeakStorage(tensor), site)

    def check_between_sites(self, watches: Iterable[Watch], site: int) -> None:
        """Look for changes made behind torch's back, which can only be placed between the last check and this one."""
        for watch in watches:
            if watch.read():
                watch.note(Change(self._log.now(), site, "", since=watch.checked_at), "numpy")
            watch.checked_at = site

    def forget(self, nodes: list[int]) -> None:
        """Drop the saves of nodes that are freed or gone."""
        if self.copies.by_node:
            self.copies.forget(nodes)
        if not self._by_node:
            return
        for node in self._by_node.keys() & nodes:
            for save in self._by_node.pop(node):
                self._remove_from_region(save)
            self.watched.pop(node, None)
        if not self._by_node:
            self._nbytes = 0

    def prune(self) -> None:
        """Forget the nodes that have died unannounced. Doing so whenever the index has doubled keeps the cost linear."""
        alive: set[int] = set()
        if self._by_node or self.copies.by_node:
            alive.update(self._nodes.walk(self._live_tensors.roots(), revisit=True).ids.values())
        self.forget([node for node in self._by_node if node not in alive])
        self.copies.prune(alive)
        baselines = {save.baseline for saves in self.watched.values() for save in saves}
        copied = sum(baseline.bits.numel() for baseline in baselines if baseline and baseline.bits is not None)
        self._nbytes = len(self._by_node) * _BYTES_FOR_A_NODE + copied
        self._prune_at = 2 * self._nbytes + _FIRST_PRUNING
