"""Compares a piece of memory, bit for bit, with what it held earlier. The memory is not kept alive for that."""

import ctypes
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.capture import compat
from workbench.capture.live.memory import Geometry, can_read_storage
from workbench.trace.records import Change, Route
from workbench.trace.tables import NONE

MAX_CHANGES = 1_000
"""How many changes are listed after one save."""


class SeenChange(NamedTuple):
    change: Change
    route: Route


@dataclass(slots=True, eq=False)
class _History:
    """Changes in time order, which the baselines of many saves share. Each reads from a position of its own."""

    changes: list[SeenChange] = field(default_factory=list)
    full_at: int = MAX_CHANGES
    """The length at which even the newest of those baselines has all the changes that it lists."""
    last_step: int = -1
    """The position of the last change that was an optimizer's step."""

    def add(self, seen: SeenChange) -> None:
        if seen.route == "fused":
            self.last_step = len(self.changes)
        self.changes.append(seen)


@dataclass(slots=True, eq=False)
class Baseline:
    """What the memory held when it was saved, and the changes that were seen since."""

    bits: Tensor | None
    history: _History
    first: int

    def changes(self, limit: int = MAX_CHANGES) -> list[SeenChange]:
        """Return the first changes after the save."""
        return self.history.changes[self.first : self.first + limit]

    def has_changes(self) -> bool:
        return len(self.history.changes) > self.first

    def was_stepped(self) -> bool:
        return self.history.last_step >= self.first


class Watch:
    """One piece of saved memory. It is read once for each write, however many nodes have saved it."""

    def __init__(self, weak_storage: compat.WeakStorage, geometry: Geometry) -> None:
        self.weak_storage = weak_storage
        self.geometry = geometry
        self.exposed_at = NONE
        """The site at which the memory was handed to another library."""
        self.checked_at = NONE
        """The site at which the memory was last looked at for that library's writes."""
        self._latest: Tensor | None = None
        self._newest: Baseline | None = None
        self._shared_history: _History | None = None
        self._open_histories: list[_History] = []
        """The histories that are not full yet."""

    @property
    def nbytes(self) -> int:
        return 0 if self._latest is None else self._latest.numel()

    def baseline(self, copy: bool) -> Baseline:
        """Return a baseline for a save of the memory as it was last read. Saves of the same bits share one."""
        bits = self._latest if copy else None
        if self._newest is None or self._newest.bits is not bits or self._newest.has_changes():
            self._newest = self._baseline_from_now(bits)
        return self._newest

    def _baseline_from_now(self, bits: Tensor | None) -> Baseline:
        """Return a baseline without changes. A new history is begun now and then, so that old ones die with their saves."""
        history = self._shared_history
        if history is None or len(history.changes) >= MAX_CHANGES:
            history = _History()
            self._shared_history = history
            self._open_histories.append(history)
        first = len(history.changes)
        history.full_at = first + MAX_CHANGES
        return Baseline(bits, history, first)

    def take_over(self, baseline: Baseline) -> Baseline:
        """Return a copy of another watch's baseline, to which this one adds its changes from now on."""
        if not baseline.has_changes():
            return self._baseline_from_now(baseline.bits)
        history = _History()
        for seen in baseline.changes():
            history.add(seen)
        self._open_histories.append(history)
        return Baseline(baseline.bits, history, first=0)

    def baseline_from_copy(self, bits: Tensor, change: Change) -> Baseline | None:
        """Return a baseline for a save that was copied before this watch began, or None if the memory is still the same."""
        if self._latest is None or _equal(bits, self._latest):
            return None
        history = _History()
        history.add(SeenChange(change, "numpy"))
        self._open_histories.append(history)
        return Baseline(bits, history, first=0)

    def read(self) -> bool:
        """Read the memory, and return whether it differs from the last reading."""
        current = self._copy_of_memory()
        if current is None:
            return False
        if self._latest is None:
            self._latest = current
            return False
        if _equal(current, self._latest):
            return False
        self._latest = current
        return True

    def note(self, change: Change, route: Route) -> None:
        """Add a change to every baseline."""
        seen = SeenChange(change, route)
        for history in self._open_histories:
            history.add(seen)
        self._open_histories = [history for history in self._open_histories if len(history.changes) < history.full_at]

    def note_if_changed(self, change: Change, route: Route) -> None:
        if self.read():
            self.note(change, route)

    def note_step(self, change: Change) -> None:
        """Take an optimizer's step for a change without proof, since comparing would copy the whole model."""
        if self._latest is not None:
            self.read()
        self.note(change, "fused")

    def differs_from(self, baseline: Baseline) -> bool:
        """Return whether a backward would read other bits than were saved. Changes may have been undone."""
        if baseline.was_stepped():
            return True
        if not baseline.has_changes() or baseline.bits is None or self._latest is None:
            return False
        return not _equal(baseline.bits, self._latest)

    def may_have_changed(self) -> bool:
        """Take a quick look without a call to torch, where the memory is one piece on the CPU."""
        storage = self._readable_storage()
        if storage is None or self._latest is None:
            return False
        length = self.geometry.end - self.geometry.start
        if not self._latest.is_cpu or storage.device.type != "cpu" or self._latest.numel() != length:
            return True
        current = ctypes.string_at(storage.data_ptr() + self.geometry.start, length)
        return current != ctypes.string_at(self._latest.data_ptr(), length)

    def _readable_storage(self) -> torch.UntypedStorage | None:
        storage = compat.storage_if_alive(self.weak_storage)
        if storage is None or not can_read_storage(storage, self.geometry):
            return None
        return storage

    @compat.isolated
    def _copy_of_memory(self) -> Tensor | None:
        storage = self._readable_storage()
        if storage is None:
            return None
        raw = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return raw.as_strided(self.geometry.shape, self.geometry.strides, self.geometry.start).clone()


@compat.isolated
def _equal(one: Tensor, other: Tensor) -> bool:
    return one.device == other.device and torch.equal(one, other)
