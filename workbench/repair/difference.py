"""Measures how far the gradients of one replay are from those of the reference.

A relative error alone would fail correct repairs. The bias before a batch norm has a gradient that is nothing but
rounding errors, and Adam makes whole steps of those. So a difference counts only if it is larger than a tolerance that
suits the type of number, than the rounding errors of the step's largest gradient, and than what a third run shows: the
reference again, with other rounding errors.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workbench.replay.gradients import Sample, Update, Values
from workbench.replay.run import Replay

_LEAST_TOLERANCE = 1e-3
_EPSILONS = 16
_MOST_ROUNDING_SHARE = 1e-2
_NOISE_MARGIN = 10


class GradientPlace(NamedTuple):
    name: str
    is_step: bool
    """False for a backward that no step followed."""
    number: int
    """Which of this parameter's steps it is, from 0; or which of those backwards."""


class Difference(NamedTuple):
    """How one parameter's gradient differs from the reference, at one step."""

    place: GradientPlace
    distance: float
    """The length of the difference."""
    size: float
    """The length of the gradient."""
    reference_size: float
    cosine: float | None
    """None if one of the two is zero."""
    largest_element: float
    """Of the difference."""
    rounding: float
    """A length that rounding errors alone may have at this step."""

    @property
    def relative_error(self) -> float:
        if self.distance == 0:
            return 0.0
        return self.distance / self.reference_size if self.reference_size else float("inf")


class Comparison(NamedTuple):
    updates: list[list[Difference]]
    """For each step that both replays took with the same random numbers, the difference of each parameter."""
    is_past_fault: bool
    """Whether those reach the fault."""
    drew_other_numbers: bool
    """Whether later steps could not be compared, because the replays had drawn other random numbers."""
    tolerance: float

    def differences(self) -> Iterator[Difference]:
        for update in self.updates:
            yield from update

    def first_mismatches(self, noise: "Comparison | None" = None) -> list[Difference]:
        """Return the real differences of the first step that has any, the largest first.

        Only that step is a fair measure: after it, the two runs no longer have the same weights. `noise` compares the
        reference with another run of itself.
        """
        own_noise = {} if noise is None else {each.place: each for each in noise.differences()}
        drift = 0.0
        for update in self.updates:
            noises = [own_noise[each.place] for each in update if each.place in own_noise]
            if noise is not None and not noises and noise.drew_other_numbers:
                return []
            drift = max([drift, *(_share_of_noise(each) for each in noises)])
            mismatches = [each for each in update if self._is_real(each, own_noise.get(each.place), drift)]
            if mismatches:
                return sorted(mismatches, key=lambda each: -each.relative_error)
        return []

    def _is_real(self, difference: Difference, noise: Difference | None, drift: float) -> bool:
        allowed = (self.tolerance + _NOISE_MARGIN * drift) * difference.reference_size + difference.rounding
        if noise is not None:
            allowed += _NOISE_MARGIN * noise.distance
        return difference.distance > allowed


def compare(run: Replay, reference: Replay, fault_at: int) -> Comparison:
    """Pair the gradients of two replays. `fault_at` counts the reference's backwards up to the fault."""
    precision = max(run.gradients.precision, reference.gradients.precision)
    tolerance = max(_LEAST_TOLERANCE, _EPSILONS * precision)
    rounding_share = min(_EPSILONS * precision, _MOST_ROUNDING_SHARE)
    merges_backwards = _has_ended(run) and _has_ended(reference) and run.backwards != reference.backwards
    ours: dict[GradientPlace, tuple[Update, Sample]] = {}
    for update, samples in _placed(run, merges_backwards):
        for place, sample in samples.items():
            ours.setdefault(place, (update, sample))

    updates: list[list[Difference]] = []
    is_past_fault = False
    for update, samples in _placed(reference, merges_backwards):
        shared = {place: ours.pop(place) for place in samples if place in ours}
        if any(our_update.random_state != update.random_state for our_update, _ in shared.values()):
            return Comparison(updates, is_past_fault, True, tolerance)
        expected = {place: sample.values for place, sample in samples.items() if np.isfinite(sample.values).all()}
        rounding = rounding_share * max(map(_length, expected.values()), default=0.0)
        pairs = [(place, sample.values) for place, (_, sample) in shared.items() if place in expected]
        if pairs:
            updates.append([_difference(place, values, expected[place], rounding) for place, values in pairs])
            is_past_fault = update.backwards >= fault_at
    return Comparison(updates, is_past_fault, False, tolerance)


def _has_ended(run: Replay) -> bool:
    return run.error is None and not run.was_cut_short


def _placed(run: Replay, only_last_backward: bool) -> Iterator[tuple[Update, dict[GradientPlace, Sample]]]:
    """Yield a replay's updates in their order. Of programs with unlike backwards, only the last ones can be paired."""
    for update in run.gradients.steps:
        yield update, {GradientPlace(sample.name, True, sample.number): sample for sample in update.samples}
    for update in run.gradients.last_backwards:
        if not only_last_backward:
            yield update, {GradientPlace(sample.name, False, sample.number): sample for sample in update.samples}
        elif update.backwards == run.backwards:
            yield update, {GradientPlace(sample.name, False, 0): sample for sample in update.samples}


def _difference(place: GradientPlace, values: Values, expected: Values, rounding: float) -> Difference:
    size = _length(values)
    reference_size = _length(expected)
    if not np.isfinite(size):
        return Difference(place, np.inf, np.inf, reference_size, None, np.inf, rounding)
    width = max(len(values), len(expected))
    values, expected = _padded([values, expected], width)
    cosine = float(values @ expected) / (size * reference_size) if size * reference_size else None
    gap = values - expected
    return Difference(place, _length(gap), size, reference_size, cosine, float(np.abs(gap).max(initial=0)), rounding)


def _padded(arrays: Sequence[Values], width: int) -> list[Values]:
    """A parameter without a gradient has no values, which is as good as zeros."""
    return [np.pad(values, (0, width - len(values))) for values in arrays]


def _length(values: Values) -> float:
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(values))


def _share_of_noise(noise: Difference) -> float:
    """Return the relative error of a gradient between two correct runs, if it is more than rounding errors itself."""
    is_substantial = noise.reference_size * _LEAST_TOLERANCE > noise.rounding
    return noise.relative_error if is_substantial else 0.0
