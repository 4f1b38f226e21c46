"""Notices an update that uses a gradient which an earlier update has used, and which was not cleared since.

A gradient is followed by its memory: setting it to None gives the next one other memory, and zeroing it is a write. No
value is read. A missing `zero_grad` shows at once, so only the first few updates at each site are followed.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from workbench.capture import compat
from workbench.capture.live.nodes import Leaf
from workbench.capture.log import Log
from workbench.trace.records import Moment, Reuse
from workbench.trace.tables import NONE

_FOLLOWED_STEPS = 24
"""Each group of parameters counts as a step."""
_FOLLOWED_BACKWARDS = 8
"""Updates by hand are followed after this many backwards of a recording."""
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


class UsedGradients:
    def __init__(self, log: Log) -> None:
        self._log = log
        self.by_weight: dict[int, _Used] = {}
        self._weights_by_storage: dict[int, set[int]] = {}
        self._steps: Counter[int] = Counter()
        self._latest: dict[int, compat.WeakStorage] = {}
        """The gradients that the last backward has left, while updates by hand are followed."""

    def restart(self) -> None:
        for collection in (self.by_weight, self._weights_by_storage, self._steps, self._latest):
            collection.clear()
        self._log.notes.reuses.clear()

    def after_step(self, step: Moment, parameters: Iterable[tuple[Tensor, int]]) -> None:
        """Judge the gradients that one of torch's optimizers has just used. `parameters` come with their weights."""
        self._steps[step.site] += 1
        follows_on = self._steps[step.site] <= _FOLLOWED_STEPS
        if not self.by_weight and not follows_on:
            return
        for tensor, weight in parameters:
            used = self.by_weight.pop(weight, None)
            gradient = _gradient_of(tensor)
            if gradient is None or weight == NONE:
                continue
            if used and not used.by_hand and used.storage.address == compat.storage_of(gradient):
                self._judge(used, weight, step)
            if follows_on:
                self._follow(weight, _Used(compat.WeakStorage(gradient), step, compat.version_of(gradient)))

    def after_write(self, weight: int, time: int, site: int) -> None:
        """Judge a write to a weight as an update by hand. Only one line's writes are compared with each other."""
        used = self.by_weight.get(weight)
        if used and used.update.site == site:
            self._judge(used, weight, Moment(time, site))
        elif not used and weight in self._latest:
            self._follow(weight, _Used(self._latest[weight], Moment(time, site), version=None))

    def after_backward(self, leaves: list[Leaf]) -> None:
        """Note where the gradients lie, for the updates by hand that may follow."""
        self._latest.clear()
        if self._log.notes.backward_count >= _FOLLOWED_BACKWARDS:
            return
        for _, tensor, weight in leaves:
            if weight != NONE and (gradient := _gradient_of(tensor)) is not None:
                self._latest[weight] = compat.WeakStorage(gradient)

    def before_backward(self, leaves: list[Leaf], backward: Moment) -> None:
        """Forget the gradients that have been cleared, and note that this backward adds to the others."""
        for _, tensor, weight in leaves:
            used = self.by_weight.get(weight)
            if used is None:
                continue
            if not used.is_still_in(_gradient_of(tensor)):
                del self.by_weight[weight]
            elif used.added_to is None:
                used.added_to = backward

    def note_write(self, storage: int, call: str) -> None:
        """Forget a gradient that is overwritten, or that the program changes in any way before the next backward."""
        for weight in self._weights_by_storage.get(storage, ()):
            used = self.by_weight.get(weight)
            if used and used.storage.address == storage and (used.added_to is None or call.endswith(_OVERWRITING)):
                del self.by_weight[weight]

    def _follow(self, weight: int, used: _Used) -> None:
        self.by_weight[weight] = used
        self._weights_by_storage.setdefault(used.storage.address, set()).add(weight)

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
