"""Takes the measurements that `--values` asks for: how far values have moved, and the norms of the gradients."""

import struct
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from workbench.capture import compat
from workbench.capture.live.memory import can_read_values
from workbench.capture.live.norms import norm_of
from workbench.capture.parts import Parts
from workbench.capture.probe import Probe, RunningBackward, RunningStep, TorchCall
from workbench.options import Options
from workbench.trace.records import FirstNorm, Moment
from workbench.trace.tables import NONE

_gradient_row = struct.Struct("qqd").pack
_movement_row = struct.Struct("qqqd").pack


class MeasurementProbe(Probe):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._values = False
        self._is_scaled = False
        """Whether a GradScaler has scaled the loss, so that the size of a gradient says nothing."""
        self._first_values: dict[tuple[int, int], Tensor] = {}
        self._copied_bytes = 0
        self._prune_at = 0

    @property
    def is_in_use(self) -> bool:
        return self._values

    def begin(self, options: Options) -> None:
        self._values |= options.values

    def after_call(self, call: TorchCall) -> None:
        self._is_scaled |= call.location.caller_of(*compat.LOSS_SCALING) is not None

    def after_backward(self, run: RunningBackward, returned: list[Tensor]) -> None:
        if run.outer or compat.in_func_transform():
            return
        for _, tensor, weight in run.leaves:
            if (NONE, weight) not in self._first_values:
                self.measure(tensor, NONE, weight, run.graph.time)
            if not returned and not self._is_scaled:
                self._measure_gradient(compat.gradient_of(tensor), weight, run.graph.time)

    def before_step(self, step: RunningStep) -> None:
        self.after_step(step)

    def after_step(self, step: RunningStep) -> None:
        for tensor, weight in zip(step.parameters, step.weights, strict=True):
            self.measure(tensor, NONE, weight, step.moment.time)

    def after_write(self, moment: Moment, call: str, tensor: Tensor, weight: int) -> None:
        if self._log.notes.backward_count:  # before that, the model is being built
            self.measure(compat.base_of(tensor), NONE, weight, moment.time)

    def finish(self, variables: Mapping[str, Any]) -> None:
        self._first_values.clear()
        self._copied_bytes = self._prune_at = 0

    def start_watched_afresh(self) -> None:
        """Forget the first values of the watched tensors, and the distances from those."""
        self._first_values = {key: first for key, first in self._first_values.items() if key[0] == NONE}
        rows = self._log.table("movements")
        self._log.replace("movements", rows[rows["label"] == NONE])

    @compat.isolated
    def measure(self, tensor: Tensor, label: int, weight: int, time: int) -> None:
        """Log the distance from the first value seen, relative to that value's norm. This synchronises."""
        if not self._values or not tensor.is_floating_point() or tensor.element_size() < 2:
            return
        if is_lazy(tensor) or not can_read_values(tensor) or label == weight == NONE:
            return
        if (label, weight) not in self._first_values:
            self._keep_first_value(tensor, label, weight)
        first = self._first_values[label, weight]
        if first.shape != tensor.shape or first.device != tensor.device:
            return
        distance = norm_of(tensor - first) / (norm_of(first) or 1.0)
        self._log.rows["movements"].frombytes(_movement_row(time, label, weight, distance))

    @compat.isolated
    def _measure_gradient(self, gradient: Tensor | None, weight: int, time: int) -> None:
        """Log the norm of a weight's gradient. This synchronises."""
        if gradient is None or weight == NONE:
            return
        if gradient.is_sparse:
            gradient = gradient.coalesce().values()
        if gradient.element_size() < 2 or not can_read_values(gradient):
            return
        self._log.rows["gradients"].frombytes(_gradient_row(time, weight, norm_of(gradient)))

    def _keep_first_value(self, tensor: Tensor, label: int, weight: int) -> None:
        if self._copied_bytes > self._prune_at:
            self._forget_dead_weights()
        self._first_values[label, weight] = tensor.detach().clone()
        self._copied_bytes += tensor.nbytes
        self._log.notes.first_norms.append(FirstNorm(label, weight, norm_of(tensor)))

    def _forget_dead_weights(self) -> None:
        """Drop the copies of weights that are gone. Doing so whenever the copies have doubled keeps the cost linear."""
        for label, weight in list(self._first_values):
            if weight != NONE and not self._graphs.weights.is_alive(weight):
                del self._first_values[label, weight]
        self._copied_bytes = sum(first.nbytes for first in self._first_values.values())
        self._prune_at = 2 * self._copied_bytes
