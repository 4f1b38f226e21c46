"""Gives autograd's nodes their ids and sites, and logs the edges and saves of each at most once.

The forward pass only appends a site for each sequence number that it used. The graph is read when a backward is about
to run it, or while something still holds it at the end.

A node's position on the clock is its sequence number, plus the count of other threads' nodes that were adopted before it.
"""

import struct
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np
from torch import Tensor, UntypedStorage

from workbench.capture import compat
from workbench.capture.compat import AccumulateGrad, Node
from workbench.capture.live.deep_graphs import BLOCK_BITS, free_through_queue
from workbench.capture.live.saves import is_readable, saves_of
from workbench.capture.live.weights import Weights
from workbench.capture.log import Log, row_packer
from workbench.trace.tables import (
    COLUMNS,
    DTYPES,
    FIRST_TIME,
    NEVER,
    NODE_TICK,
    NONE,
    TEMPORARY_LEAVES,
    TICK_BITS,
    Read,
    Rows,
    node_id,
    nodes_before,
)

SAVES_PER_WALK = 4_000
"""Saves are logged for the explorer alone. Those of further nodes are read only if something goes wrong."""
_STAMP_BLOCK = 1 << BLOCK_BITS
_TIME_BLOCK = _STAMP_BLOCK << TICK_BITS
_STAMP = "autograd-workbench"
_as_int = struct.Struct("i").pack
_edge_row = row_packer("edges")
_save_row = row_packer("saves")
_storage_row = row_packer("storages")
_NO_OPERATION = _as_int(NONE)
_EDGES = int(Read.EDGES)  # arithmetic on flags is slow
_SAVES = int(Read.SAVES)
_OPERATION_COLUMN = COLUMNS["nodes"].index("operation")
_SITE_COLUMN = COLUMNS["nodes"].index("site")
_FREED_COLUMN = COLUMNS["nodes"].index("freed")
_READ_COLUMN = COLUMNS["nodes"].index("read")


class Leaf(NamedTuple):
    """A leaf tensor that the program holds, with the node that accumulates its gradient."""

    accumulator: Node
    tensor: Tensor
    weight: int


class _Stretch(NamedTuple):
    """The recorded thread's sequence numbers from `first` on, and how many nodes had been adopted before them."""

    first: int
    adopted_before: int


class NodeStretch(NamedTuple):
    """The entries of some nodes that were made in a row."""

    sites: "array[int]"
    operations: "array[int]"
    read: bytes
    are_freed: bytes


@dataclass(slots=True)
class Walk:
    """The nodes below some roots. Do not keep one: it holds the graph."""

    ids: dict[Node, int]
    held_leaves: list[Leaf]
    made_elsewhere: list[Node]
    """Nodes made before this recording or on another thread, about whose past the log may be incomplete."""


class _Operations(dict[type, int]):
    """Gives the word for a class of node, such as that for "MulBackward0"."""

    def __init__(self, log: Log) -> None:
        self._log = log

    def __missing__(self, kind: type) -> int:
        word = NONE if kind is type(None) else self._log.word(kind.__name__)
        if not issubclass(kind, compat.CustomNode):  # the user's class may be short-lived, and may hold tensors
            self[kind] = word
        return word


class Nodes:
    def __init__(self, log: Log, weights: Weights) -> None:
        self._log = log
        self._weights = weights
        self.operation_of = _Operations(log)
        # One entry for each position from `base` on.
        self.base = 0
        self.base_number = 0
        """Subtracted from the sequence number of a new node on the recorded thread, this gives its entry."""
        self.sites = array("i")
        self.operations = array("i")
        self._read = bytearray()
        self._freed = array("q")
        self._older: dict[int, int] = {}
        """For each node from before `base` that may be alive, where its row starts in the flat nodes table."""
        self._stretches = [_Stretch(0, 0)]
        self._has_pins = False
        self._stamps = count(1)
        self._temporaries = count(TEMPORARY_LEAVES, -1)
        self._token = object()
        self._allocations: dict[int, tuple[int, weakref.ref[UntypedStorage]]] = {}
        """Numbers the saved storages, since a new one may take the address of one that was freed. To reserve their
        addresses with `WeakStorage` instead splits the heap, which made a convnet a fifth slower."""
        self._allocation_numbers = count(1)

    def end(self) -> int:
        """Return the first position that has no site yet."""
        return self.base + len(self.sites)

    def next_number(self) -> int:
        """Return the recorded thread's first sequence number that has no site yet."""
        return self.base_number + len(self.sites)

    def assign_site(self, end: int, site: int) -> None:
        """Give a site to the recorded thread's sequence numbers up to `end` that have none yet."""
        length = end - self.base_number
        self.sites.frombytes(_as_int(site) * (length - len(self.sites)))
        self.operations.frombytes(_NO_OPERATION * (length - len(self.operations)))

    def skip_to(self, end: int, site: int) -> None:
        """Give a site to the positions up to `end`, for nodes of another thread."""
        skipped = end - self.end()
        if skipped <= 0:
            return
        next_number = self.next_number()
        self.base_number -= skipped
        self._log.adopted_nodes += skipped
        self.assign_site(next_number, site)
        if self._stretches[-1].first == next_number:
            self._stretches.pop()
        self._stretches.append(_Stretch(next_number, self._log.adopted_nodes))

    def adopt(self, node: Node, site: int) -> None:
        """Give the next position to a node of another thread. Its inputs must have their ids pinned."""
        own_id = node_id(self.end())
        self.skip_to(self.end() + 1, site)
        self.operations[-1] = self.operation_of[type(node)]
        node.metadata[_STAMP] = (self._token, own_id)
        self._has_pins = True
        for below, _ in node.next_functions:
            is_inner_node = below is not None and type(below) is not AccumulateGrad
            if is_inner_node and own_id ^ self.pinned_id(below) >= _TIME_BLOCK:  # the edge leaves its block
                free_through_queue(node, below)

    def pin(self, node: Node) -> None:
        """Keep a node's id in its metadata, after which its sequence number no longer matters."""
        node.metadata[_STAMP] = (self._token, self.identify(node))
        self._has_pins = True

    def pinned_id(self, node: Node) -> int:
        """Return the id that is kept in a node's metadata, or 0 if there is none that the log still knows."""
        token, own_id = node.metadata.get(_STAMP, (None, 0))
        is_known = token is self._token and (nodes_before(own_id) >= self.base or own_id in self._older)
        return own_id if is_known else 0

    def _catch_up(self) -> None:
        """Bring the other arrays to the length of `sites`, each by itself, since an interrupt may have come between two."""
        length = len(self.sites)
        self.operations.frombytes(_NO_OPERATION * (length - len(self.operations)))
        self._read.extend(bytes(length - len(self._read)))
        self._freed.frombytes(bytes(self._freed.itemsize * (length - len(self._freed))))

    def _position(self, number: int) -> int:
        """Return the position of one of the recorded thread's sequence numbers."""
        stretch = self._stretches[-1]
        if number < stretch.first:
            stretch = self._stretches[bisect_right(self._stretches, (number, NEVER)) - 1]
        return number + stretch.adopted_before

    def identify(self, node: Node) -> int:
        """Return a node's id. That of an unwatched thread may carry one of our numbers, but rarely our operation too."""
        if self._has_pins and (pinned := self.pinned_id(node)):
            return pinned
        number = compat.sequence_nr_of(node)
        position = self._position(number) if self._log.adopted_nodes else number
        index = position - self.base
        operation = self.operation_of[type(node)]
        if 0 <= index < len(self.sites) and self.operations[index] in (operation, NONE):
            self.operations[index] = operation
            return (position + 1) << TICK_BITS | NODE_TICK  # `node_id`, without the call
        if self._older_cell(node_id(position), _OPERATION_COLUMN, NONE) == operation:
            return node_id(position)
        return self.pinned_id(node) or self._stamp(node, operation)

    def _stamp(self, node: Node, operation: int) -> int:
        """Make up an id for a node whose making was not seen, and keep it in the node's metadata."""
        stamp = NODE_TICK - next(self._stamps) % NODE_TICK  # walks go from new to old, and so do these
        node.metadata[_STAMP] = (self._token, stamp)
        rows = self._log.rows["nodes"]
        self._older[stamp] = len(rows)
        rows.extend((stamp, operation, NONE, 0, 0))
        return stamp

    def _older_cell(self, node: int, column: int, default: int) -> int:
        if node not in self._older:
            return default
        return self._log.rows["nodes"][self._older[node] + column]

    def note_operation(self, node: Node | None) -> None:
        """Note the operation of a node that a call on this thread has just returned."""
        if node is None:
            return
        number = compat.sequence_nr_of(node)
        index = number - self.base_number if number >= self._stretches[-1].first else -1
        if 0 <= index < len(self.sites) and self.operations[index] == NONE:
            self.operations[index] = self.operation_of[type(node)]

    def site_of(self, node: int) -> int:
        """Return the site that made a node, if that is known."""
        index = nodes_before(node) - self.base
        if index < 0:
            return self._older_cell(node, _SITE_COLUMN, NONE)
        return self.sites[index] if index < len(self.sites) else NONE

    def freed_by(self, node: int) -> int:
        """Return the time of the backward that freed a node, or 0."""
        index = nodes_before(node) - self.base
        if index < 0:
            return self._older_cell(node, _FREED_COLUMN, 0)
        return self._freed[index] if index < len(self._freed) else 0

    def mark_freed(self, nodes: Iterable[int], time: int) -> None:
        """Note that the backward at this time has freed the nodes, unless an earlier one had."""
        freed = self._freed
        first = self.base + 1
        rows = self._log.rows["nodes"]
        for node in nodes:
            index = (node >> TICK_BITS) - first
            if index >= 0:
                if not freed[index]:
                    freed[index] = time
            elif node in self._older:
                cell = self._older[node] + _FREED_COLUMN
                if not rows[cell]:
                    rows[cell] = time

    def is_untouched_from(self, first: int) -> bool:
        """Return whether no walk has come since this position, and all nodes since are the recorded thread's."""
        return len(self._read) <= first - self.base and not self._has_pins

    def stretch_from(self, first: int) -> NodeStretch:
        start = first - self.base
        read = bytes(flags & _EDGES for flags in self._read[start:])
        return NodeStretch(self.sites[start:], self.operations[start:], read, bytes(map(bool, self._freed[start:])))

    def repeat(self, stretch: NodeStretch, first: int, time: int) -> None:
        """Give the newest nodes the entries of earlier ones, as if they had been walked, and freed at this time."""
        start = first - self.base
        self._catch_up()
        self.sites[start:] = stretch.sites
        self.operations[start:] = stretch.operations
        self._read[start:] = stretch.read
        self._freed[start:] = array("q", map(time.__mul__, stretch.are_freed))

    def _mark_read(self, node: int, part: int) -> bool:
        """Note that a node's edges or its saves are in the log. Return whether they were not before."""
        flags: bytearray | array[int] = self._read
        index = nodes_before(node) - self.base
        if index < 0:
            flags = self._log.rows["nodes"]
            index = self._older[node] + _READ_COLUMN
        is_first_time = not flags[index] & part
        flags[index] |= part
        return is_first_time

    def log_graph(self, root: Node) -> int:
        """Log the graph below a node, and return the node's id."""
        return self.walk([root], revisit=False).ids[root]

    def walk(self, roots: Iterable[Node], revisit: bool, with_saves: bool = True, oldest: int = 0) -> Walk:
        """Log the nodes below the roots that are not in the log yet.

        With `revisit`, go on through those that are, unless they were seen being made before the node `oldest`.
        """
        self._catch_up()
        walk = Walk({}, [], [])
        ids = walk.ids
        new_nodes = []
        stack: list[Node] = []
        waiting_roots = list(roots)
        # This loop runs for every node of every backward, so it uses locals and spells out the common case of `identify`.
        base = self.base
        length = 0 if self._has_pins or self._log.adopted_nodes else len(self.sites)
        read = self._read
        operations = self.operations
        operation_of = self.operation_of
        first_id = node_id(base)
        sequence_nr_of = compat.sequence_nr_of
        add_edge = self._log.rows["edges"].frombytes
        while stack or waiting_roots:
            if stack:
                node = stack.pop()
            else:  # the newest root comes first, and most of the others lie below it
                node = waiting_roots.pop()
                if node in ids:
                    continue
                if type(node) is AccumulateGrad:
                    ids[node] = self._leaf(node, walk)
                    continue
                ids[node] = self.identify(node)
            own_id = ids[node]
            index = (own_id - first_id) >> TICK_BITS
            if index >= 0:
                is_new = not read[index]
                read[index] |= _EDGES
            else:
                is_new = self._mark_read(own_id, _EDGES)
                walk.made_elsewhere.append(node)
            if is_new:
                new_nodes.append(node)
            elif not revisit or FIRST_TIME <= own_id < oldest:
                continue
            block = _TIME_BLOCK if own_id >= FIRST_TIME else _STAMP_BLOCK
            for below, _ in node.next_functions:
                if below is None:
                    continue
                below_id = ids.get(below)
                if below_id is None:
                    kind = type(below)
                    if kind is AccumulateGrad:
                        below_id = self._leaf(below, walk)
                    else:
                        entry = sequence_nr_of(below) - base
                        operation = operation_of[kind]
                        if 0 <= entry < length and (operations[entry] == NONE or operations[entry] == operation):
                            operations[entry] = operation
                            below_id = first_id + entry * FIRST_TIME
                        else:
                            below_id = self.identify(below)
                        stack.append(below)
                    ids[below] = below_id
                if is_new:
                    add_edge(_edge_row(own_id, below_id))
                    if own_id ^ below_id >= block:  # the edge leaves its block, and leads to no leaf
                        free_through_queue(node, below)
        if with_saves:
            time = self._log.now()
            for node in new_nodes[:SAVES_PER_WALK]:
                self.log_saves(node, ids[node], time)
        return walk

    def _leaf(self, accumulator: Node, walk: Walk) -> int:
        """Return the id of a leaf, and add it to the walk if the program holds it."""
        tensor = self._weights.held_leaf(accumulator)
        if tensor is not None:
            weight = self._weights.add(tensor, compat.storage_of(tensor))
            walk.held_leaves.append(Leaf(accumulator, tensor, weight))
            if weight != NONE:
                return ~weight
        return next(self._temporaries)

    def log_saves(self, node: Node, own_id: int, time: int) -> None:
        """Log what a node has saved, unless that is in the log already."""
        if not self._mark_read(own_id, _SAVES) or not compat.saved_slots(node):
            return
        log = self._log
        saves = [(save.slot, save.tensor) for save in saves_of(node)]
        if not saves and is_readable(node):
            saves = [("checkpoint_input", tensor) for tensor in compat.checkpoint_inputs(node)]
        for slot, tensor in saves:
            storage = compat.storage_of(tensor)
            weight = self._weights.find(tensor, storage)
            version = compat.version_of(tensor)
            row = _save_row(own_id, log.word(slot), storage, weight, log.layout(tensor), version, time)
            log.rows["saves"].frombytes(row)
            if storage and weight == NONE and not compat.is_wrapper(tensor):
                memory = tensor.untyped_storage()
                allocation = self._allocation_of(memory)
                nbytes = memory.nbytes()
                if type(nbytes) is int:  # it may be symbolic
                    log.rows["storages"].frombytes(_storage_row(own_id, storage, allocation, nbytes))

    def _allocation_of(self, memory: UntypedStorage) -> int:
        key = id(memory)
        if key not in self._allocations:
            reference = weakref.ref(memory, partial(self._allocations.pop, key))
            self._allocations[key] = (next(self._allocation_numbers), reference)
        number, _ = self._allocations[key]
        return number

    def table(self) -> Rows:
        """Return the trace's table of nodes: the older rows, and one for each position since."""
        self._catch_up()
        recent = np.empty(len(self.sites), DTYPES["nodes"])
        recent["time"] = node_id(self.base) + np.arange(len(recent), dtype=np.int64) * FIRST_TIME
        recent["operation"] = np.array(self.operations)
        recent["site"] = np.array(self.sites)
        recent["freed"] = np.array(self._freed)
        recent["read"] = np.array(self._read)
        return np.concatenate((self._log.table("nodes"), recent))

    def rebase(self, kept: Rows, alive: set[int]) -> None:
        """Start afresh at the current position, with these rows as all that is known of the past."""
        self._log.replace("nodes", kept)
        width = len(COLUMNS["nodes"])
        self._older = {node: width * row for row, node in enumerate(kept["time"].tolist()) if node in alive}
        self.base = self._log.nodes_made()
        self.base_number = self.base - self._log.adopted_nodes
        self._drop_dead_stretches()
        del self.sites[:], self.operations[:], self._read[:], self._freed[:]

    def _drop_dead_stretches(self) -> None:
        starts = [stretch.first + stretch.adopted_before for stretch in self._stretches]
        needed = {bisect_right(starts, nodes_before(node)) - 1 for node in self._older if node >= FIRST_TIME}
        needed.update((0, len(starts) - 1))
        self._stretches = [stretch for index, stretch in enumerate(self._stretches) if index in needed]

    def nbytes(self) -> int:
        return len(self.sites) * DTYPES["nodes"].itemsize
