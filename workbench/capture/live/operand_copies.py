"""Keeps the bytes of operands that NumPy shares, once the line tracer has had its time.

`model(torch.from_numpy(state))` saves memory that can change behind torch's back. To follow it line by line costs several
times as much as a small model does. So after a while the operands are only copied, and compared when a
backward reaches the call. Most graphs of an agent die without one, and cost no more than the copy.
"""

import ctypes
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.capture import compat
from workbench.capture.live.memory import Geometry

_BYTES_FOR_A_NODE = 512
_FEW = 64
_FIRST_PRUNING = 4 << 20


@dataclass(slots=True)
class OperandCopy:
    weak_storage: "weakref.ref[torch.UntypedStorage]"
    """Torch keeps a storage's Python object for as long as the memory."""
    start: int
    """Where the bytes lie in the storage."""
    content: bytes

    def is_gone(self) -> bool:
        return self.weak_storage() is None

    def has_changed(self) -> bool:
        storage = self.weak_storage()
        if storage is None or storage.nbytes() < self.start + len(self.content):
            return False
        return ctypes.string_at(storage.data_ptr() + self.start, len(self.content)) != self.content

    def covers(self, storage: int, geometry: Geometry) -> bool:
        is_within = self.start <= geometry.start and geometry.end <= self.start + len(self.content)
        own_storage = self.weak_storage()
        return is_within and own_storage is not None and storage == compat.identity_of(own_storage)

    @compat.isolated
    def bits_of(self, geometry: Geometry) -> Tensor:
        """Return a part of the copy in the form in which a `Watch` keeps it."""
        raw = torch.frombuffer(bytearray(self.content), dtype=torch.uint8)
        return raw.as_strided(geometry.shape, geometry.strides, geometry.start - self.start).clone()


def copy_of(tensor: Tensor) -> OperandCopy | None:
    """Return a copy of a tensor's bytes, or None unless they are one piece of the CPU's memory."""
    if type(tensor) is not Tensor or not tensor.is_cpu or not compat.is_one_readable_piece(tensor):
        return None
    storage = tensor.untyped_storage()
    address = tensor.data_ptr()
    content = ctypes.string_at(address, tensor.nbytes)
    return OperandCopy(weakref.ref(storage), address - storage.data_ptr(), content)


class OperandCopies:
    def __init__(self) -> None:
        self.by_node: dict[int, list[OperandCopy]] = {}
        self._nbytes = 0
        self._prune_at = _FIRST_PRUNING

    def add(self, nodes: range, copies: list[OperandCopy]) -> None:
        """Keep the copies for all the nodes of a call, since any of them may have saved the operands."""
        self.by_node.update(dict.fromkeys(nodes, copies))
        self._nbytes += _BYTES_FOR_A_NODE * len(nodes)
        for copy in copies:
            self._nbytes += len(copy.content)

    def changed_among(self, nodes: Iterable[int]) -> set[int]:
        copied = self.by_node.keys() & nodes if self.by_node else ()
        return {node for node in copied if any(map(OperandCopy.has_changed, self.by_node[node]))}

    def forget(self, nodes: Iterable[int]) -> None:
        for node in self.by_node.keys() & nodes:
            del self.by_node[node]
        # The graphs of an agent's actions die without a backward, and their operands with them.
        if len(self.by_node) < _FEW:
            self.by_node = {
                node: copies for node, copies in self.by_node.items() if not all(map(OperandCopy.is_gone, copies))
            }
            self._nbytes = sum(len(copy.content) for copies in self.by_node.values() for copy in copies)

    def needs_pruning(self) -> bool:
        return self._nbytes > self._prune_at

    def prune(self, alive: set[int]) -> None:
        """Forget the nodes that have died. Doing so whenever the copies have doubled keeps the cost linear."""
        self.by_node = {node: copies for node, copies in self.by_node.items() if node in alive}
        sizes = {id(copy): len(copy.content) for copies in self.by_node.values() for copy in copies}
        self._nbytes = _BYTES_FOR_A_NODE * len(self.by_node) + sum(sizes.values())
        self._prune_at = 2 * self._nbytes + _FIRST_PRUNING
