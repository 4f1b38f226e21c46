"""Keeps the last values of each loss, in order to tell a run that diverges from one that overflows by chance.

Those on a GPU stay there until the end, so that it is never waited for.
"""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from workbench.capture import compat
from workbench.capture.live.memory import can_read_values
from workbench.capture.probe import Glance, Probe, RunningBackward, RunningStep
from workbench.options import Options
from workbench.trace.records import Moment, Symptom

_KEPT_VALUES = 32
"""A GPU tells of an overflow some steps late, and those steps must not push out all the finite values."""
_LEAST_VALUES = 3
_GROWTH = 1e4
_GROWTH_BEFORE = 10
_MOST_SITES = 20
_RISE_OF_A_RANGE_TEST = 100


@dataclass
class _Course:
    first: Tensor | float
    began: Moment
    last: deque[Tensor | float] = field(default_factory=lambda: deque(maxlen=_KEPT_VALUES))


class _FirstStep(NamedTuple):
    moment: Moment
    rate: float


class LossValuesProbe(Probe):
    allows_glances = True

    def begin(self, options: Options) -> None:
        self._courses: dict[int, _Course] = {}
        self._first_step: _FirstStep | None = None
        self._highest_rate = 0.0

    def after_glance(self, glance: Glance) -> bool:
        if glance.site in self._courses and not self._log.notes.non_finite:
            self._courses[glance.site].last.append(glance.loss)
        return True

    def before_backward(self, run: RunningBackward) -> None:
        if run.inputs or run.outer or self._log.notes.non_finite:
            return
        loss = _copy_of(run.outputs[0]) if run.loss is None else run.loss
        if loss is None:
            return
        site = run.location.site
        if site not in self._courses and len(self._courses) < _MOST_SITES:
            self._courses[site] = _Course(loss, run.moment)
        if site in self._courses:
            self._courses[site].last.append(loss)

    def after_update_by_hand(self, moment: Moment, weight: int) -> None:
        if self._first_step is None and self._courses:
            self._first_step = _FirstStep(moment, 0.0)

    def after_step(self, step: RunningStep) -> None:
        if not isinstance(step.learning_rate, (int, float)):
            return
        if self._first_step is None or not self._first_step.rate:
            self._first_step = _FirstStep(step.moment, float(step.learning_rate))
        self._highest_rate = max(self._highest_rate, step.learning_rate)

    @compat.isolated
    def finish(self, variables: Mapping[str, Any]) -> None:
        step = self._first_step
        if step and self._highest_rate > _RISE_OF_A_RANGE_TEST * step.rate:
            return  # the rate is being raised in order to see where the loss blows up
        for course in self._courses.values():
            first = abs(float(course.first))
            last = [value for loss in course.last if math.isfinite(value := abs(float(loss)))]
            if _has_blown_up(first, last):
                numbers = (first, last[-1], step.rate if step else 0.0)
                self._log.symptom(Symptom("diverged", course.began, step.moment if step else None, numbers=numbers))


def _has_blown_up(first: float, last: list[float]) -> bool:
    """Return whether the last value lies far above the first, and the one before it does too. One alone may be a bad batch."""
    usual = max(first, 1)
    return len(last) >= _LEAST_VALUES and last[-1] > _GROWTH * usual and last[-2] > _GROWTH_BEFORE * usual


@compat.isolated
def _copy_of(loss: object) -> Tensor | None:
    if type(loss) is Tensor and can_read_values(loss) and loss.numel() == 1:
        return loss.detach().clone()
    return None
