"""Notes how far the steps move each weight, and whether they had anything to go by.

A few of each weight's values are copied at its first step, and compared at the end. Gradients are read only at the first
steps and then ever more rarely. For a weight that none of torch's optimizers has stepped, its backwards stand for the steps. No
value is fetched from a device before the end.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from workbench.capture import compat
from workbench.capture.live.memory import can_read_values
from workbench.capture.probe import Probe, RunningBackward, RunningStep
from workbench.capture.program.scopes import Scopes
from workbench.options import Options
from workbench.trace.records import Moment, Symptom
from workbench.trace.tables import NONE

_MOST_VALUES = 1_021
"""A prime, so that the values that are picked do not all lie in one column."""
_FIRST_LOOKS = 4
_MOST_WEIGHTS = 5_000
_NEGLIGIBLE_RATE = 1e-6
"""A schedule has run out once it gives no more than this share of its highest rate."""


class UpdatesProbe(Probe):
    allows_glances = True

    def begin(self, options: Options) -> None:
        self._steps: Counter[int] = Counter()
        """By the first weight of the group that is stepped."""
        self._first_values: dict[int, Tensor] = {}
        self._nonzero_counts: dict[int, list[Tensor]] = {}
        """For each weight, how many values of its gradient were not zero at each look."""
        self._idle_since: dict[int, tuple[int, Moment]] = {}
        """For each group whose learning rate is negligible by now, the number and the moment of the first such step."""
        self._highest_rates: dict[int, float] = {}
        self._sites: dict[int, int] = {}
        """Where each group is stepped."""
        self._stepped: set[int] = set()
        self._unfed: dict[int, Moment] = {}
        """For each weight, the first backward that has reached it and left no gradient."""
        self._backwards: Counter[int] = Counter()
        """By their sites."""

    def after_backward(self, run: RunningBackward, returned: list[Tensor]) -> None:
        self._backwards[run.location.site] += 1
        if not run.inputs and not run.outer and _is_time_for_a_look(self._backwards[run.location.site]):
            by_hand = [leaf for leaf in run.leaves if leaf.weight not in self._stepped]
            self._look([leaf.tensor for leaf in by_hand], [leaf.weight for leaf in by_hand])
            for _, tensor, weight in by_hand:
                if weight in self._first_values and compat.gradient_of(tensor) is None:
                    self._unfed.setdefault(weight, run.moment)

    def before_step(self, step: RunningStep) -> None:
        if not step.weights:
            return
        group = step.weights[0]
        count = self._steps[group] = self._steps[group] + 1
        rate = step.learning_rate
        if isinstance(rate, (int, float)) and self._is_negligible(group, rate):
            self._idle_since.setdefault(group, (count, step.moment))
        else:
            self._idle_since.pop(group, None)
        if _is_time_for_a_look(count):
            self._sites[group] = step.moment.site
            self._stepped.update(step.weights)
            self._look(step.parameters, step.weights)

    def _is_negligible(self, group: int, rate: float) -> bool:
        highest = self._highest_rates[group] = max(rate, self._highest_rates.get(group, 0.0))
        return abs(rate) <= _NEGLIGIBLE_RATE * highest

    @compat.isolated
    def _look(self, tensors: Sequence[Tensor], weights: list[int]) -> None:
        for tensor, weight in zip(tensors, weights, strict=True):
            is_new = weight not in self._first_values and weight != NONE and len(self._first_values) < _MOST_WEIGHTS
            if is_new and (values := _some_values(tensor)) is not None:
                self._first_values[weight] = values.clone()
                self._nonzero_counts[weight] = []
            gradient = compat.gradient_of(tensor) if weight in self._nonzero_counts else None
            if gradient is not None and can_read_values(gradient):
                self._nonzero_counts[weight].append(gradient.count_nonzero())

    @compat.isolated
    def finish(self, variables: Mapping[str, Any]) -> None:
        self._log.notes.looked_for_symptoms = True
        records = self._log.notes.weights
        for _, tensor in Scopes([self._position.namespace, variables]).names.tensors if self._first_values else ():
            weight = self._graphs.weights.known_weight(tensor)
            if weight in self._first_values and not compat.is_view(tensor):
                records[weight].moved, records[weight].norm = _distance_and_norm(self._first_values[weight], tensor)
        for weight, counts in self._nonzero_counts.items():
            records[weight].zero_gradients = 0 if any(counts) else len(counts)
        if unfed := tuple(weight for weight in self._unfed if not self._nonzero_counts[weight]):
            self._log.symptom(Symptom("no_gradient_arrived", self._unfed[unfed[0]], weights=unfed))
        busy_sites = {site for group, site in self._sites.items() if group not in self._idle_since}
        for group, (first, moment) in self._idle_since.items():
            if self._sites[group] not in busy_sites:  # a single group is frozen in this way
                self._log.symptom(Symptom("no_learning_rate", moment, numbers=(first - 1, self._steps[group])))


def _is_time_for_a_look(count: int) -> bool:
    return count <= _FIRST_LOOKS or count.bit_count() == 1


def _some_values(tensor: Tensor) -> Tensor | None:
    if not can_read_values(tensor) or not tensor.is_floating_point() or not tensor.numel():
        return None
    if not tensor.is_contiguous():
        return tensor.detach()[0].flatten()[:_MOST_VALUES]
    flat = tensor.detach().view(-1)
    stride = -(-len(flat) // _MOST_VALUES)
    return flat[:: stride | 1]


def _distance_and_norm(first: Tensor, tensor: Tensor) -> tuple[float | None, float]:
    """Return how far a weight is from its first values, and the norm of those. Both are scaled up from the picked values."""
    now = _some_values(tensor)
    if now is None or now.shape != first.shape:
        return None, 0.0
    before, after = (values.cpu().double() for values in (first, now))
    scale = math.sqrt(tensor.numel() / first.numel())
    distance = scale * (after - before).norm().item()
    return (distance, scale * before.norm().item()) if math.isfinite(distance) else (None, 0.0)
