"""Notices an update that uses a gradient which an earlier update has used, and which was not cleared since.

A gradient is followed by its memory: setting it to None gives the next one other memory, and zeroing it is a write. Values
are read only where NumPy could have done that. Usually all that memory is gone by the next backward, and then no single
gradient is looked at.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter, call
from typing import NamedTuple, TypeGuard

from torch import Tensor, UntypedStorage

from workbench.capture import compat
from workbench.capture.live.memory import can_read_values, may_be_shared
from workbench.capture.probe import Glance, Probe, RunningBackward, RunningStep
from workbench.options import Options
from workbench.trace.records import Moment, Reuse
from workbench.trace.tables import NONE

_OVERWRITING = ("zero_", "fill_", "copy_", "__setitem__")
_GRADIENT = attrgetter("grad")

Memory = weakref.ref[UntypedStorage | Tensor]
"""Torch keeps a storage's Python object for as long as the memory. A sparse gradient has none, and stands for itself."""


class _Stepped(NamedTuple):
    """The gradients that one step has used."""

    step: Moment
    weights: list[int]
    memories: list[Memory]
    versions: list[int]


@dataclass(slots=True)
class _Used:
    """A weight's gradient, as an update left it."""

    memory: Memory
    update: Moment
    version: int | None
    """None after an update by hand, which may go through `.data` and so not show the gradient."""
    added_to: Moment | None = None
    """The first backward that has added to it since."""

    def is_still_in(self, gradient: Tensor | None) -> bool:
        if gradient is None or not _has_own_memory(gradient) or _memory_of(gradient) is not self.memory():
            return False
        if self.added_to is None and _may_be_zeroed_by_numpy(gradient):
            return False
        return self.added_to is not None or self.version in (None, compat.version_of(gradient))


class UsedGradientsProbe(Probe):
    def begin(self, options: Options) -> None:
        self._last_step: _Stepped | None = None
        """This is set until the next backward or step."""
        self._used: dict[int, _Used] = {}
        """By their weights, the used gradients that a backward has found still there, and those used by hand."""
        self._latest: dict[int, Memory] = {}
        """The gradients that the last backward has left for the weights which no optimizer has stepped."""
        self._stepped: set[int] = set()
        self._writes: dict[int, bool] = {}
        """The memories that were written to since the last backward or update, and whether they were overwritten."""

    def after_step(self, step: RunningStep) -> None:
        """Judge the gradients that one of torch's optimizers has just used."""
        self._apply_writes()
        self._stepped.update(step.weights)
        for tensor, weight in zip(step.parameters, step.weights, strict=True) if self._used else ():
            used = self._used.pop(weight, None)
            if used and used.version is not None and used.is_still_in(compat.gradient_of(tensor)):
                self._judge(used, weight, step.moment)
        weights = step.weights
        gradients = list(map(_GRADIENT, step.parameters))
        memory_of: Callable[[Tensor], UntypedStorage | Tensor] = Tensor.untyped_storage  # this needs no call in Python
        if set(map(type, gradients)) != {Tensor} or not compat.have_memory(gradients):
            memory_of = _memory_of
            weights = [weight for weight, each in zip(weights, gradients, strict=True) if _has_own_memory(each)]
            gradients = list(filter(_has_own_memory, gradients))
        memories = list(map(weakref.ref, map(memory_of, gradients)))
        self._last_step = _Stepped(step.moment, weights, memories, list(map(compat.counted_version, gradients)))

    def after_plain_write(self, moment: Moment, call: str, storage: int) -> None:
        if self._last_step or self._used:
            self._writes[storage] = self._writes.get(storage) or call.endswith(_OVERWRITING)

    def after_update_by_hand(self, moment: Moment, weight: int) -> None:
        """Judge the gradient that an update by hand has used. Only one line's writes are compared with each other."""
        used = self._used.get(weight)
        if used and not self._is_cleared(used):
            if used.update.site == moment.site:
                self._judge(used, weight, moment)
        elif weight in self._latest:
            self._used[weight] = _Used(self._latest[weight], moment, version=None)
            self._writes.pop(_address(self._latest[weight]), None)

    def before_backward(self, run: RunningBackward) -> None:
        """Forget the gradients that have been cleared, and note that this backward adds to the others."""
        self._apply_writes()
        for _, tensor, weight in run.leaves if self._used and not run.inputs else ():
            used = self._used.get(weight)
            if used and not used.is_still_in(compat.gradient_of(tensor)):
                del self._used[weight]
            elif used and used.added_to is None:
                used.added_to = run.moment

    def after_backward(self, run: RunningBackward, returned: list[Tensor]) -> None:
        if not run.inputs:
            self._note_latest((weight, tensor) for _, tensor, weight in run.leaves)

    def before_glance(self, glance: Glance) -> bool:
        self._apply_writes()
        if self._used:
            self._used = {weight: used for weight, used in self._used.items() if used.memory() is not None}
        return not self._used

    def after_glance(self, glance: Glance) -> bool:
        if not self._stepped.issuperset(glance.weights):
            self._note_latest(zip(glance.weights, glance.leaves, strict=True))
        return True

    def _note_latest(self, leaves: Iterable[tuple[int, Tensor]]) -> None:
        """Note where a backward has left its gradients, for the updates by hand that may follow."""
        by_hand = [(weight, leaf.grad) for weight, leaf in leaves if weight not in self._stepped and leaf.is_leaf]
        self._latest = {weight: weakref.ref(_memory_of(each)) for weight, each in by_hand if _has_own_memory(each)}

    def _apply_writes(self) -> None:
        """Follow the stepped gradients that still exist one by one, and forget those that the program has written to."""
        last, self._last_step = self._last_step, None
        if last and set(map(type, map(call, last.memories))) != {type(None)}:
            used = zip(last.weights, last.memories, last.versions, strict=True)
            self._used |= {
                weight: _Used(memory, last.step, version) for weight, memory, version in used if weight != NONE
            }
        if self._writes:
            self._used = {weight: used for weight, used in self._used.items() if not self._is_cleared(used)}
            self._writes.clear()

    def _is_cleared(self, used: _Used) -> bool:
        """Return whether a gradient was overwritten, or changed in any way before a backward added to it."""
        was_overwritten = self._writes.get(_address(used.memory))
        return was_overwritten is not None and (was_overwritten or used.added_to is None)

    def _judge(self, used: _Used, weight: int, update: Moment) -> None:
        """Log a reuse if a backward has added to the old gradient. One record for each site is enough."""
        if used.added_to is None:
            return
        reuses = self._log.notes.reuses
        reuse = next((reuse for reuse in reuses if reuse.update.site == update.site), None)
        if reuse is None:
            reuses.append(Reuse(used.update, used.added_to, update, used.version is None, [weight]))
            self._log.needed_times.update((used.update.time, used.added_to.time, update.time))
        elif weight not in reuse.weights:
            reuse.weights.append(weight)


def _has_own_memory(gradient: Tensor | None) -> TypeGuard[Tensor]:
    if gradient is None or compat.is_wrapper(gradient):
        return False
    return gradient.is_sparse or compat.has_storage(gradient)


def _memory_of(gradient: Tensor) -> UntypedStorage | Tensor:
    return gradient if gradient.is_sparse else gradient.untyped_storage()


@compat.isolated
def _may_be_zeroed_by_numpy(gradient: Tensor) -> bool:
    return may_be_shared(gradient) and gradient.is_cpu and can_read_values(gradient) and not gradient.any()


def _address(memory: Memory) -> int:
    storage = memory()
    return 0 if storage is None else compat.identity_of(storage)
