"""Says where a tensor's values lie in memory, and whether they can be read at all.

Reading the wrong tensor does not raise: it ends the process. FSDP frees a parameter's storage and keeps its shape, and a
wrapper subclass has a storage with nothing in it. So all code that reads values asks `can_read_values` first.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.capture import compat


class Geometry(NamedTuple):
    """Where a tensor's elements lie in its storage, in bytes. The last axis runs over the bytes of one element."""

    start: int
    end: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def row_stride(self) -> int:
        """The stride of the outermost axis that has more than one entry."""
        strides = [stride for length, stride in zip(self.shape, self.strides, strict=True) if length > 1]
        return max(strides, default=1)

    def width(self, row_stride: int) -> int:
        """Return how many columns this spans, if the storage is laid out in rows of so many bytes."""
        axes = zip(self.shape, self.strides, strict=True)
        return 1 + sum((length - 1) * stride for length, stride in axes if stride % row_stride)

    def may_overlap(self, other: "Geometry") -> bool:
        """Return False if the two lie one after the other, or in different columns as `x[:, 0]` and `x[:, 1]` do."""
        if self.end <= other.start or other.end <= self.start:
            return False
        row = self.row_stride
        other_starts_within = (other.start - self.start) % row < self.width(row)
        starts_within_other = (self.start - other.start) % row < other.width(row)
        return other_starts_within or starts_within_other


def geometry_of(tensor: Tensor) -> Geometry | None:
    """Return None for a tensor without plain memory of its own: sparse, nested, meta, empty, or a wrapper."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta or compat.is_wrapper(tensor):
        return None
    if compat.is_jit_tracing():  # sizes are tensors then, and reading them warns
        return None
    return _geometry(tensor.storage_offset(), tensor.size(), tensor.stride(), tensor.element_size())


@lru_cache(maxsize=4_096)
def _geometry(offset: int, shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> Geometry | None:
    if 0 in shape:
        return None
    axes = [(length, stride * size) for length, stride in zip(shape, strides, strict=True) if stride]
    start = offset * size
    end = start + size + sum((length - 1) * stride for length, stride in axes)
    return Geometry(start, end, (*(length for length, _ in axes), size), (*(stride for _, stride in axes), 1))


def geometry_of_item(tensor: Tensor, index: object) -> Geometry | None:
    """Return where `tensor[index]` lies. If that is no plain view, return where the whole tensor lies."""
    whole = geometry_of(tensor)
    if whole is None or index is ... or not _is_basic_index(index):
        return whole
    try:
        return _geometry_of_view(tensor, index)
    except (IndexError, ValueError, RuntimeError):  # the user's own call is about to raise this
        return whole


@compat.isolated
def _geometry_of_view(tensor: Tensor, index: object) -> Geometry | None:
    return geometry_of(tensor.detach()[index])  # type: ignore[index]


def _is_basic_index(index: object) -> bool:
    """Return whether an index selects a view, and can be evaluated without running any of the user's code."""
    if type(index) is tuple:
        return all(type(part) is not tuple and _is_basic_index(part) for part in index)
    if type(index) is slice:
        return all(map(_is_basic_index, (index.start, index.stop, index.step)))
    return index is None or index is ... or type(index) in (int, np.int64, np.int32)


def can_read_values(tensor: Tensor) -> bool:
    """Return whether the tensor has values in plain memory, which may be read right now."""
    geometry = geometry_of(tensor)
    if geometry is None or not compat.storage_of(tensor):
        return False
    return can_read_storage(tensor.untyped_storage(), geometry)


def can_read_storage(storage: torch.UntypedStorage, geometry: Geometry) -> bool:
    """Return whether this part of a storage may be read right now."""
    return storage.nbytes() >= geometry.end and not compat.is_capturing_graph()


def number_on_cpu(value: object) -> float | None:
    """Return the single number in a tensor, or None if the program uses a GPU or could notice the reading."""
    if compat.uses_gpu() or compat.has_dispatch_modes() or compat.is_jit_tracing():
        return None
    if type(value) is not Tensor or not value.is_cpu:
        return None
    if not value.dtype.is_floating_point or not compat.is_one_readable_piece(value) or value.numel() != 1:
        return None
    return compat.item_of(value)


def may_be_shared(tensor: Tensor) -> bool:
    """Return whether NumPy or another library may share this memory: torch then forbids resizing it."""
    try:
        storage = tensor.untyped_storage()
        return not storage.resizable() and not (tensor.is_cpu and storage.is_shared())
    except (RuntimeError, NotImplementedError):
        return False
