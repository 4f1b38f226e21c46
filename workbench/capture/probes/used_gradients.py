"""Notices an update that uses a gradient which an earlier update has used, and which was not cleared since.

A gradient is followed by its memory: setting it to None gives the next one other memory, and zeroing it is a write. No
value is read.
"""

from collections import defaultdict
from dataclasses import dataclass

from torch import Tensor

from workbench.capture import compat
from workbench.capture.probe import Probe, RunningBackward, RunningStep
from workbench.options import Options
from workbench.trace.records import Moment, Reuse
from workbench.trace.tables import NONE

_OVERWRITING = ("zero_", "fill_", "copy_", "__setitem__")


@dataclass(slots=True)
class _Used:
    """A weight's gradient, as an update left it."""

    storage: compat.WeakStorage
    update: Moment
    version: int | None
    """None after an update by hand, which may go through `.data` and so not show the gradient."""
    added_to: Moment | None = None
    """The first backward that has added to it since."""

    @property
    def by_hand(self) -> bool:
        return self.version is None

    def is_still_in(self, gradient: Tensor | None) -> bool:
        if gradient is None or compat.storage_of(gradient) != self.storage.address:
            return False
        return self.added_to is not None or self.version in (None, compat.version_of(gradient))


class UsedGradientsProbe(Probe):
    def begin(self, options: Options) -> None:
        self._used: dict[int, _Used] = {}
        """By their weights."""
        self._latest: dict[int, compat.WeakStorage] = {}
        """The gradients that the last backward has left for the weights which no optimizer has stepped."""
        self._stepped: set[int] = set()
        self._by_storage: dict[int, set[int]] = defaultdict(set)
        """The weights of `_used` by the memory of their gradients, which DistributedDataParallel lets several share."""

    def after_step(self, step: RunningStep) -> None:
        """Judge the gradients that one of torch's optimizers has just used."""
        self._stepped.update(step.weights)
        for tensor, weight in zip(step.parameters, step.weights, strict=True):
            used = self._forget(weight)
            gradient = _gradient_of(tensor)
            if gradient is None or weight == NONE:
                continue
            if used and not used.by_hand and used.storage.address == compat.storage_of(gradient):
                self._judge(used, weight, step.moment)
            self._follow(weight, _Used(compat.WeakStorage(gradient), step.moment, compat.version_of(gradient)))

    def after_write(self, moment: Moment, call: str, tensor: Tensor, weight: int, is_tracked: bool) -> None:
        """Judge a write to a weight as an update by hand. Only one line's writes are compared with each other."""
        if weight == NONE:
            self._forget_if_changed(compat.storage_of(tensor), call)
        elif not is_tracked:
            used = self._used.get(weight)
            if used and used.update.site == moment.site:
                self._judge(used, weight, moment)
            elif not used and weight in self._latest:
                self._follow(weight, _Used(self._latest[weight], moment, version=None))

    def before_backward(self, run: RunningBackward) -> None:
        """Forget the gradients that have been cleared, and note that this backward adds to the others."""
        for _, tensor, weight in run.leaves if self._used and not run.inputs else ():
            used = self._used.get(weight)
            if used is None:
                continue
            if not used.is_still_in(_gradient_of(tensor)):
                self._forget(weight)
            elif used.added_to is None:
                used.added_to = run.moment

    def after_backward(self, run: RunningBackward, returned: list[Tensor]) -> None:
        """Note where the gradients lie, for the updates by hand that may follow."""
        if run.inputs:
            return
        self._latest.clear()
        for _, tensor, weight in run.leaves:
            if weight not in self._stepped and weight != NONE and (gradient := _gradient_of(tensor)) is not None:
                self._latest[weight] = compat.WeakStorage(gradient)

    def _forget_if_changed(self, storage: int, call: str) -> None:
        """Forget a gradient that is overwritten, or that the program changes in any way before the next backward."""
        for weight in list(self._by_storage.get(storage, ())):
            used = self._used.get(weight)
            if used and (used.added_to is None or call.endswith(_OVERWRITING)):
                self._forget(weight)

    def _follow(self, weight: int, used: _Used) -> None:
        self._used[weight] = used
        self._by_storage[used.storage.address].add(weight)

    def _forget(self, weight: int) -> _Used | None:
        used = self._used.pop(weight, None)
        if used is not None:
            sharers = self._by_storage[used.storage.address]
            sharers.discard(weight)
            if not sharers:
                del self._by_storage[used.storage.address]
        return used

    def _judge(self, used: _Used, weight: int, update: Moment) -> None:
        """Log a reuse if a backward has added to the old gradient. One record for each site is enough."""
        if used.added_to is None:
            return
        reuses = self._log.notes.reuses
        reuse = next((reuse for reuse in reuses if reuse.update.site == update.site), None)
        if reuse is None:
            reuses.append(Reuse(used.update, used.added_to, update, used.by_hand, [weight]))
            self._log.needed_times.update((used.update.time, used.added_to.time, update.time))
        elif weight not in reuse.weights:
            reuse.weights.append(weight)


def _gradient_of(tensor: Tensor) -> Tensor | None:
    """Return a leaf's gradient, if that has memory of its own."""
    gradient = tensor.grad if tensor.is_leaf else None
    if gradient is None or compat.is_wrapper(gradient) or not compat.storage_of(gradient):
        return None
    return gradient
