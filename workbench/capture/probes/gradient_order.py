"""Follows what becomes of gradients between their backward and a step: cleared, mixed with another loss's, or clipped.

Such a fault lies in the order of a loop's lines, so it shows in the first iterations, or in those after a new line has
run. Only those are looked at.
"""

import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import Tensor, UntypedStorage

from workbench.capture import compat
from workbench.capture.live.memory import can_read_values
from workbench.capture.probe import Glance, Probe, RunningBackward, RunningStep
from workbench.capture.program.stacks import Location
from workbench.options import Options
from workbench.trace.records import Moment, Symptom, SymptomName
from workbench.trace.tables import NONE

_MOST_BACKWARDS = 100
_BACKWARDS_AFTER_A_NEW_LINE = 16
_MOST_RESTARTS = 8
_MOST_WEIGHTS = 400
_CLIPPING = ("mul_", "clamp_", "clip_", "clamp_min_", "clamp_max_", "__imul__")
_OVERWRITING = ("zero_", "fill_", "copy_")
_UNSCALING = "unscale_"


@dataclass(eq=False)
class _Share:
    """What one backward has added to the gradients of some weights."""

    moment: Moment
    weights: set[int]
    served: dict[int, set[int]] = field(default_factory=dict)
    """The weights that were updated with it, by the site of the update. What it has left on others may be cleared on purpose."""


class GradientOrderProbe(Probe):
    def begin(self, options: Options) -> None:
        self._backwards_left = _MOST_BACKWARDS
        self._restarts_left = _MOST_RESTARTS
        self._waiting: dict[int, list[_Share]] = {}
        """For each weight, the shares that are in its gradient."""
        self._storages: dict[int, int] = {}
        """The weights by the memory of their gradients."""
        self._memories: dict[int, weakref.ref[UntypedStorage]] = {}
        """For each weight, the memory in which the last backward left its gradient."""
        self._used: Counter[tuple[int, int]] = Counter()
        """By the site of the backward and the weight."""
        self._cleared: list[tuple[_Share, int]] = []
        self._last_step: Moment | None = None
        """This is set until the next backward."""
        self._clip: Moment | None = None
        """The first clipping of gradients that still wait for their step."""
        self._has_clipped_in_time = False
        self._found: dict[tuple[SymptomName, int], Symptom] = {}
        self._steps: dict[int, Moment] = {}
        """For each weight, the first step that it had."""
        self._update: Moment | None = None
        self._in_update: dict[int, list[_Share]] = {}
        """The shares of each weight that the latest update has used. One by hand comes weight by weight."""
        self._clipped_late: dict[int, tuple[Moment, Moment]] = {}
        """Each with the step before it. That counts once the gradient is cleared: one that is kept may serve as momentum."""
        self._zeroed_at: dict[int, Moment] = {}
        """The writes that have overwritten a gradient which was still waiting."""

    def on_new_place(self, location: Location, frame: FrameType) -> None:
        if not self._backwards_left and self._restarts_left:
            self._restarts_left -= 1
            self._backwards_left = _BACKWARDS_AFTER_A_NEW_LINE

    def before_glance(self, glance: Glance) -> bool:
        if self._backwards_left:
            self._stop()
        return True

    def _stop(self) -> None:
        self._end_update()
        self._backwards_left = 0
        self._clip = self._last_step = None
        self._zeroed_at.clear()
        self._clipped_late.clear()
        self._waiting.clear()
        self._storages.clear()
        self._memories.clear()

    def before_backward(self, run: RunningBackward) -> None:
        if not self._backwards_left or run.inputs or run.outer:
            return
        self._end_update()
        self._zeroed_at.clear()
        for _, tensor, weight in run.leaves:
            if compat.gradient_of(tensor) is None:
                self._note_cleared(weight)
        self._clipped_late.clear()

    def _note_cleared(self, weight: int) -> None:
        self._cleared += [(share, weight) for share in self._waiting.pop(weight, ())]
        if weight in self._clipped_late:
            self._note("clipped_after_step", *self._clipped_late.pop(weight))

    def after_backward(self, run: RunningBackward, returned: list[Tensor]) -> None:
        if not self._backwards_left or run.inputs or run.outer:
            return
        self._backwards_left -= 1
        self._last_step = self._clip = None
        leaves = [leaf for leaf in run.leaves[:_MOST_WEIGHTS] if leaf.weight != NONE]
        share = _Share(run.moment, {leaf.weight for leaf in leaves})
        self._storages = {storage: weight for storage, weight in self._storages.items() if weight not in share.weights}
        for _, tensor, weight in leaves:
            gradient = compat.gradient_of(tensor)
            if gradient is not None and can_read_values(gradient):
                self._waiting.setdefault(weight, []).append(share)
                self._storages[compat.storage_of(gradient)] = weight
                self._memories[weight] = weakref.ref(gradient.untyped_storage())
        if not self._backwards_left:
            self._stop()

    def after_update_by_hand(self, moment: Moment, weight: int) -> None:
        if self._backwards_left:
            self._note_update(weight, moment)

    def after_plain_write(self, moment: Moment, call: str, storage: int) -> None:
        owner = self._storages.get(storage)
        if owner is None or self._memories[owner]() is None:  # another tensor may lie where a gradient was
            return
        if call.endswith(_UNSCALING):
            if self._clip:
                self._note("clipped_before_unscaling", self._clip, moment)
        elif call.endswith(_OVERWRITING):
            if owner in self._waiting:
                self._zeroed_at[owner] = moment
            self._note_cleared(owner)
        elif call.endswith(_CLIPPING) and owner in self._waiting:
            self._clip = self._clip or moment
            self._has_clipped_in_time = True
        elif call.endswith(_CLIPPING) and self._last_step:
            self._clipped_late.setdefault(owner, (moment, self._last_step))

    def after_step(self, step: RunningStep) -> None:
        if not self._backwards_left:
            return
        self._last_step = step.moment
        for weight in step.weights:
            self._note_update(weight, step.moment)
        self._end_update()

    def _note_update(self, weight: int, moment: Moment) -> None:
        """Hand a weight's waiting shares to the update that is under way."""
        if weight in self._zeroed_at and weight not in self._waiting:
            self._note("cleared_before_update", self._zeroed_at.pop(weight), moment, weight)
        shares = self._waiting.pop(weight, [])
        # If the memory is gone, the program has put a gradient of its own making there.
        if not shares or self._memories[weight]() is None:
            return
        if self._update and self._update.site != moment.site:
            self._end_update()
        self._update = self._update or moment
        self._in_update[weight] = shares
        self._steps.setdefault(weight, moment)
        self._used.update((share.moment.site, weight) for share in shares)

    def _end_update(self) -> None:
        update, self._update = self._update, None
        used, self._in_update = self._in_update, {}
        if update is None:
            return
        updated = set(used)
        ends = {(shares[0], shares[-1]) for shares in used.values() if len(shares) > 1}
        mixed = {(first, last) for first, last in ends if _is_left_over(first, last, updated, update.site)}
        for weight, shares in used.items():
            if (shares[0], shares[-1]) in mixed:
                self._note("other_loss", shares[0].moment, update, weight)
            for share in shares:
                share.served.setdefault(update.site, set()).add(weight)

    def _note(self, what: SymptomName, at: Moment, other: Moment, weight: int | None = None) -> None:
        known = self._found.get((what, at.site), Symptom(what, at, other))
        weights = known.weights if weight is None or weight in known.weights else (*known.weights, weight)
        self._found[what, at.site] = Symptom(what, known.at, known.other, weights)

    def finish(self, variables: Mapping[str, Any]) -> None:
        self._end_update()
        for symptom in self._found.values():
            if symptom.what != "clipped_after_step" or not self._has_clipped_in_time:
                self._log.symptom(symptom)
        self._log_cleared()

    def _log_cleared(self) -> None:
        """Log each backward whose gradients were thrown away at least as often as they were used."""
        unused = [(share.moment, weight) for share, weight in self._cleared if not share.served]
        cleared = Counter((moment.site, weight) for moment, weight in unused)
        wasted = [key for key, count in cleared.items() if count >= 2 and 0 < self._used[key] <= count]
        for site in {site for site, _ in wasted}:
            first = next(moment for moment, _ in unused if moment.site == site)
            weights = tuple(weight for its_site, weight in wasted if its_site == site)
            counts = (cleared[site, weights[0]], self._used[site, weights[0]])
            self._log.symptom(Symptom("cleared_unused", first, self._steps[weights[0]], weights, counts))


def _is_left_over(first: _Share, last: _Share, updated: set[int], site: int) -> bool:
    """Return whether a share has served another model's update, and has then waited through this model's own backward.

    Two heads that share a body add up their gradients there on purpose. Then the last backward reaches a head of its own.
    An update that has used both shares, as under accumulation, belongs to the same model.
    """
    other_sites = first.served.keys() - last.served.keys() - {site}
    of_other_models = set().union(*(first.served[other] for other in other_sites))
    return bool(of_other_models) and last.weights <= updated | of_other_models
