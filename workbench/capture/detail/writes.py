"""Logs writes: by in-place calls, and by the ways round the version counter."""

import weakref
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.capture import compat
from workbench.capture.detail.call_kinds import CallKind
from workbench.capture.live.hidden_saves import SavedOperand
from workbench.capture.live.regions import Region
from workbench.capture.live.saves import tensors_in
from workbench.capture.live.watch import Watch
from workbench.capture.log import row_packer
from workbench.capture.parts import Parts, RecorderPart
from workbench.capture.probe import Probe, Probes
from workbench.capture.program.stacks import Location
from workbench.trace.records import Change, Moment, Route
from workbench.trace.tables import NONE, Wrote

_VIEW = int(Wrote.VIEW)  # arithmetic on flags is slow
_UNVERSIONED = int(Wrote.UNVERSIONED)
_TRACKED = int(Wrote.TRACKED)
_write_row = row_packer("writes")
_MAX_SEARCHES = 48
"""Each takes up to a few milliseconds."""


class Target(NamedTuple):
    """A tensor that a call may write to, with its storage and version before the call."""

    tensor: Tensor
    storage: int
    version: int


@dataclass(slots=True)
class PendingWrite:
    """A call that may write, as things stood before it. Do not keep one: it holds the tensors."""

    name: str
    time: int
    targets: list[Target]
    unversioned: bool = False
    route: Route = "data"
    watches: list[Watch] = field(default_factory=list)
    hidden: list[SavedOperand] = field(default_factory=list)


def named_targets(call_kind: CallKind, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors that a call says it will write to."""
    if kwargs.get("out") is not None:
        return tensors_in(kwargs["out"])
    if call_kind in (CallKind.WRITE, CallKind.UNVERSIONED_WRITE) or kwargs.get("inplace") is True:
        first_argument = args[0] if args else next(iter(kwargs.values()), None)
        return tensors_in(first_argument)
    return []


def updates_statistics(kwargs: dict[str, Any]) -> bool:
    """Return whether a call to `batch_norm` or `instance_norm` with these keywords is in training mode."""
    return bool(kwargs.get("training", kwargs.get("use_input_stats")))


def _hides_saves(name: str, args: tuple[Any, ...]) -> bool:
    """Return whether the call is a tracked write to a view, whose node does not show what it saves."""
    if name == "__setitem__":
        return True
    is_view = bool(args) and isinstance(args[0], Tensor) and compat.is_view(args[0])
    return is_view and any(tensor.requires_grad for tensor in tensors_in(args))


class Writes(RecorderPart):
    def __init__(self, parts: Parts, probes: Probes) -> None:
        super().__init__(parts)
        self._probes = probes
        self._sites_with_aliases = {site for site, _ in self._log.notes.aliases}
        self._lines_with_sharers: set[tuple[int, ...]] = set()

    def before(
        self, func: Any, call_kind: CallKind, args: tuple[Any, ...], kwargs: dict[str, Any], site: int
    ) -> PendingWrite | None:
        """Note how things stand before a call that may write. Return None if it surely changes nothing of interest."""
        name = getattr(func, "__name__", "")
        if call_kind is CallKind.NORM:
            named = self._updated_statistics(args, kwargs)
            if not named:
                return None
            write = PendingWrite(name, self._log.now(), [], unversioned=True, route="statistics")
        else:
            named = named_targets(call_kind, args, kwargs)
            if named:
                self._probes.tell(Probe.before_write, named)
            write = PendingWrite(name, self._log.now(), [], unversioned=call_kind is CallKind.UNVERSIONED_WRITE)
        tensors = named
        if not named and call_kind is CallKind.UNKNOWN:
            # Some functions write without saying so, as `embedding` does under `max_norm`.
            tensors = tensors_in([*args, *kwargs.values()])
        write.targets = [Target(tensor, compat.storage_of(tensor), compat.version_of(tensor)) for tensor in tensors]
        if named:
            self._watch_saved_memory(write, args, site)
        if len(named) == 1 and torch.is_grad_enabled() and "out" not in kwargs and _hides_saves(name, args):
            write.hidden = self._graphs.hidden.operands_saved_by(func, args, kwargs)
        return write

    def _watch_saved_memory(self, write: PendingWrite, args: tuple[Any, ...], site: int) -> None:
        """Have the saved memory copied that the write could change without PyTorch noticing."""
        silent = self._graphs.silent
        item = args[1] if write.name == "__setitem__" else ...
        for tensor, storage, _ in write.targets:
            if not storage:
                continue
            has_aliases = not tensor.requires_grad and compat.has_other_aliases(tensor)
            versioned = not (has_aliases or write.unversioned)
            if not versioned or silent.unchecked_saves or silent.unsafe_views:
                write.watches += silent.before_write(tensor, item, storage, versioned, tensors_in(args), site)

    def _updated_statistics(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """Return the running statistics that a call will update, if an evaluation has ever saved any."""
        if not updates_statistics(kwargs):
            self._graphs.silent.statistics_were_saved |= torch.is_grad_enabled()
            return []
        if not self._graphs.silent.statistics_were_saved:
            return []
        return tensors_in([*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")])

    def after(self, write: PendingWrite, location: Location, frame: FrameType, nodes_made: int) -> bool:
        """Log the writes that a call has made, and return whether there were any."""
        site = location.site
        earlier_count = self._log.notes.write_count
        for target in write.targets:
            version = compat.version_of(target.tensor)
            if version == target.version and not write.unversioned:
                continue
            base = compat.base_of(target.tensor)
            flags = _TRACKED if nodes_made else 0
            if base is not target.tensor:
                flags |= _VIEW
            if version == target.version or id(base) in self._graphs.live_tensors.data_aliases:
                flags |= _UNVERSIONED
            self._log_row(write, target, version, site, flags, nodes_made)
            if write.name == "set_":
                new_storage = compat.storage_of(target.tensor)
                if new_storage != target.storage:
                    self._log_row(write, target._replace(storage=new_storage), version, site, flags, nodes_made)
            if nodes_made and base.requires_grad:
                self._follow_new_node(write, base, site)
            if target.storage and site not in self._sites_with_aliases:
                self._log_aliases(target, location, frame)
        for watch in write.watches:
            watch.note_if_changed(Change(write.time, site, write.name), write.route)
        return self._log.notes.write_count > earlier_count

    def _follow_new_node(self, write: PendingWrite, base: Tensor, site: int) -> None:
        """Note that a tracked write has given a tensor a new node, and what that node has saved out of sight."""
        self._graphs.live_tensors.recent.append(weakref.ref(base))
        if write.hidden and type(base.grad_fn) is compat.CopySlices:
            self._graphs.hidden.add_write(self._graphs.nodes.identify(base.grad_fn), write.hidden, write.time, site)

    def _log_aliases(self, target: Target, location: Location, frame: FrameType) -> None:
        """Note the names of a write's target: the local ones for each site, and all of them for the user's first lines."""
        notes = self._log.notes
        scopes = self._position.scopes(location, frame)
        self._sites_with_aliases.add(location.site)
        notes.aliases.append((location.site, scopes.local_aliases(target.storage)))

        users_frames = tuple(index for index in notes.sites[location.site].frames if notes.frames[index].user)
        is_new = users_frames not in self._lines_with_sharers and len(self._lines_with_sharers) < _MAX_SEARCHES
        if is_new and target.storage not in self._graphs.weights.storages:
            self._lines_with_sharers.add(users_frames)
            notes.sharers.append(scopes.sharers_of(target.storage, location.site))

    def _log_row(self, write: PendingWrite, target: Target, after: int, site: int, flags: int, nodes_made: int) -> None:
        time = write.time
        tensor, storage, before = target
        weight = self._graphs.weights.find(tensor, storage)
        is_versioned_weight = weight != NONE and not flags & _UNVERSIONED
        if is_versioned_weight and not self._graphs.weights.advance(weight, tensor, before, after, time):
            flags |= _UNVERSIONED
        moment = Moment(time, site)
        self._probes.tell(Probe.after_write, moment, write.name, tensor, weight)
        if not nodes_made and weight != NONE:
            self._probes.tell(Probe.after_update_by_hand, moment, weight)
        elif not nodes_made:
            self._probes.tell(Probe.after_plain_write, moment, write.name, storage or compat.identity_of(tensor))
        call = self._log.word(write.name)
        row = _write_row(time, time, 1, site, call, storage, weight, before, after, flags, nodes_made)
        self._log.rows["writes"].frombytes(row)
        self._log.notes.write_count += 1

    def before_replacing_data(self, tensor: Tensor, location: Location) -> "partial[None]":
        """Note how things stand before `tensor.data = ...`, and return the function to call after it."""
        storage = compat.storage_of(tensor)
        old = (storage, int(tensor.storage_offset()) if storage else 0)
        weight = self._graphs.weights.find(tensor, storage)
        regions = self._graphs.silent.before_replacing(tensor, location.site)
        return partial(self._after_replacing_data, tensor, location.site, old, weight, regions)

    def _after_replacing_data(
        self, tensor: Tensor, site: int, old: tuple[int, int], weight: int, regions: list[Region]
    ) -> None:
        storage = compat.storage_of(tensor)
        if not storage or old == (storage, tensor.storage_offset()):
            return
        if weight != NONE:
            self._graphs.weights.move(weight, old, tensor)
        write = PendingWrite(".data =", self._log.now(), [])
        version = compat.version_of(tensor)
        self._log_row(write, Target(tensor, storage, version), version, site, _UNVERSIONED, nodes_made=0)
        self._graphs.silent.after_replacing(regions, tensor, Change(write.time, site, write.name))
