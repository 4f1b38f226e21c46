"""Reads a tensor's memory bit for bit, later, without keeping it alive."""

import ctypes
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.capture import compat
from workbench.trace.records import Change, Route


class Geometry(NamedTuple):
    """Where a tensor's elements lie in its storage, in bytes."""

    start: int
    end: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def overlaps(self, other: "Geometry") -> bool:
        return self.start < other.end and other.start < self.end


def geometry_of(tensor: Tensor) -> Geometry | None:
    """None for tensors without plain memory of their own: sparse, nested, meta, empty, and wrappers."""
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


def is_foreign(tensor: Tensor) -> bool:
    """Whether NumPy or another library may share this memory: torch then forbids resizing it."""
    try:
        storage = tensor.untyped_storage()
        return not storage.resizable() and not (tensor.is_cpu and storage.is_shared())
    except (RuntimeError, NotImplementedError):
        return False


class Watch:
    """A copy of some saved memory, and the moments at which the memory was seen to differ."""

    def __init__(self, tensor: Tensor, geometry: Geometry, copy: bool = True) -> None:
        self.pin = compat.pin_storage(tensor)
        self.geometry = geometry
        self.original = self._latest = self._read() if copy else None
        self.changes: list[Change] = []
        self.route: Route = "data"
        self.assumed = False
        """An optimizer stepped it. That is taken for a change, since comparing would copy the whole model."""
        self.exposed = -1
        self.checked_at = -1

    @property
    def nbytes(self) -> int:
        return 0 if self._latest is None else self._latest.numel()

    def _read(self) -> Tensor | None:
        storage = compat.pinned_storage(self.pin)
        if storage is None or storage.nbytes() < self.geometry.end:
            return None
        with compat.aside():
            raw = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            return raw.as_strided(self.geometry.shape, self.geometry.strides, self.geometry.start).clone()

    def move(self, tensor: Tensor, geometry: Geometry) -> None:
        self.pin, self.geometry = compat.pin_storage(tensor), geometry

    def may_have_changed(self) -> bool:
        """A quick look without a call to torch, where the memory is one piece on the CPU."""
        storage, latest, (start, end, *_) = compat.pinned_storage(self.pin), self._latest, self.geometry
        if storage is None or latest is None or storage.nbytes() < end:
            return False
        if not latest.is_cpu or storage.device.type != "cpu" or latest.numel() != end - start:
            return True
        return ctypes.string_at(storage.data_ptr() + start, end - start) != ctypes.string_at(
            latest.data_ptr(), end - start
        )

    def poll(self) -> bool:
        """Whether the memory differs from the last look."""
        if self._latest is None or (current := self._read()) is None:
            return False
        changed, self._latest = not _equal(current, self._latest), current
        return changed

    def note(self, change: Change, route: Route) -> None:
        if not self.changes:
            self.route = route
        if len(self.changes) < 1_000:
            self.changes.append(change)

    def differs(self) -> bool:
        """Whether a backward would read other bits than were saved. Changes may have been undone."""
        if self.assumed or self.original is None or self._latest is None:
            return self.assumed
        return bool(self.changes) and not _equal(self.original, self._latest)


def _equal(one: Tensor, other: Tensor) -> bool:
    with compat.aside():
        return one.device == other.device and torch.equal(one, other)
