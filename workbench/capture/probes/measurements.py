"""Takes the measurements that `--watch` and `--values` ask for: named tensors, distances and gradient norms."""

import math
import struct
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from workbench.capture import compat
from workbench.capture.live.memory import can_read_values
from workbench.capture.parts import Parts
from workbench.capture.probe import Probe, RunningBackward, RunningStep, TorchCall
from workbench.capture.program.loops import LiveLoop
from workbench.capture.program.names import local_values
from workbench.capture.program.stacks import Location, live_frames
from workbench.options import Options
from workbench.trace.records import FirstNorm, Gap, Moment
from workbench.trace.tables import DISTANCE_UNIT, NEVER, NONE

_gradient_row = struct.Struct("qqd").pack


class MeasurementProbe(Probe):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._expressions: dict[str, CodeType] = {}
        self._values = False
        self._is_scaled = False
        """Whether a GradScaler has scaled the loss, so that the size of a gradient says nothing."""
        self._unseen: set[str] = set()
        self._leftovers: dict[str, compat.WeakStorage] = {}
        """The memory of the tensors that the expressions gave before the recording began."""
        self._first_values: dict[tuple[int, int], Tensor] = {}
        self._copied_bytes = 0
        self._prune_at = 0

    @property
    def is_in_use(self) -> bool:
        return bool(self._expressions) or self._values

    def begin(self, options: Options) -> None:
        new = [text for text in options.watch if text not in self._expressions]
        self._expressions |= {text: compile(text, "<watch>", "eval") for text in new}
        self._values |= options.values
        self._unseen.update(options.watch)
        for text in new:
            for label, tensor in self._evaluate(text, self._position.namespace):
                if type(tensor) is Tensor and compat.storage_of(tensor) and not compat.is_wrapper(tensor):
                    self._leftovers[label] = compat.WeakStorage(tensor)

    def on_turn(self, loop: LiveLoop, location: Location, frame: FrameType, time: int) -> None:
        self._sample(location, frame, time - 1)  # this is how the last iteration ended

    def after_call(self, call: TorchCall) -> None:
        self._is_scaled |= call.location.caller_of(*compat.LOSS_SCALING) is not None

    def before_backward(self, run: RunningBackward) -> None:
        self._sample(run.location, run.frame)

    def after_backward(self, run: RunningBackward, returned: list[Tensor]) -> None:
        if not self._values or run.outer or compat.in_func_transform():
            return
        for _, tensor, weight in run.leaves:
            if (NONE, weight) not in self._first_values:
                self._measure(tensor, NONE, weight, run.graph.time)
            if not returned and not self._is_scaled:
                self._measure_gradient(compat.gradient_of(tensor), weight, run.graph.time)

    def before_step(self, step: RunningStep) -> None:
        self._sample(step.location, step.frame)
        self.after_step(step)

    def after_step(self, step: RunningStep) -> None:
        for tensor, weight in zip(step.parameters, step.weights, strict=True) if self._values else ():
            self._measure(tensor, NONE, weight, step.moment.time)

    def after_write(self, moment: Moment, call: str, tensor: Tensor, weight: int, is_tracked: bool) -> None:
        if self._values and self._log.notes.backward_count:  # before that, the model is being built
            self._measure(compat.base_of(tensor), NONE, weight, moment.time)

    def finish(self, variables: Mapping[str, Any]) -> None:
        """Take the last sample, log a gap for each expression that never gave a tensor, and drop the copies of values."""
        self._sample_in([{**self._position.namespace, **variables}])
        for text in sorted(self._unseen):
            self._log.gap(Gap("watch", text))
        self._first_values.clear()
        self._copied_bytes = self._prune_at = 0

    def _sample(self, location: Location, frame: FrameType, time: int = 0) -> None:
        """Evaluate the expressions in the user's frames, from the innermost out."""
        if self._expressions:
            self._sample_in(_namespaces(location, frame), time)

    def watched(self, location: Location, frame: FrameType) -> list[tuple[str, Tensor]]:
        """Return the tensors that the expressions give now, and log nothing."""
        spaces = _namespaces(location, frame)
        found = []
        for text in self._expressions:
            found += next(filter(None, (self._evaluate(text, space) for space in spaces)), [])
        return found

    def _sample_in(self, spaces: list[dict[str, Any]], time: int = 0) -> None:
        """Evaluate each expression in the first of the namespaces in which it gives tensors."""
        for text in self._expressions:
            for space in spaces:
                found = self._evaluate(text, space)
                for label, tensor in found:
                    self._unseen.discard(text)
                    if label in self._leftovers and self._leftovers[label].address != compat.storage_of(tensor):
                        self._forget_leftover(label)
                    self._log_sample(self._log.word(label), tensor, time or self._log.now())
                if found:
                    break

    def _evaluate(self, text: str, space: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
        try:
            return _labelled(text, eval(self._expressions[text], {}, space))
        except Exception:  # not defined here, or not yet
            return []

    def _forget_leftover(self, label: str) -> None:
        """Drop what was measured of a tensor that the program has now replaced. An earlier run may have left it."""
        del self._leftovers[label]
        word = self._log.word(label)
        self._first_values.pop((word, NONE), None)
        for table in ("samples", "movements"):
            rows = self._log.table(table)
            self._log.replace(table, rows[rows["label"] != word])

    def _log_sample(self, label: int, tensor: Tensor, time: int) -> None:
        root = compat.node_of(tensor)
        node = 0 if root is None else self._graphs.nodes.log_graph(root)
        self._log.rows["samples"].extend((time, label, node, compat.version_of(tensor)))
        self._measure(tensor, label, NONE, time)

    @compat.isolated
    def _measure(self, tensor: Tensor, label: int, weight: int, time: int) -> None:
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
        scale = float(first.float().norm()) or 1.0
        distance = float((tensor - first).float().norm()) / scale
        if distance / DISTANCE_UNIT < NEVER // 2:
            self._log.rows["movements"].extend((time, label, weight, round(distance / DISTANCE_UNIT)))

    @compat.isolated
    def _measure_gradient(self, gradient: Tensor | None, weight: int, time: int) -> None:
        """Log the norm of a weight's gradient. This synchronises."""
        if gradient is None or weight == NONE:
            return
        if gradient.is_sparse:
            gradient = gradient.coalesce().values()
        if gradient.element_size() < 2 or not can_read_values(gradient):
            return
        # Squares of a vanishing or exploding gradient leave the range of float32.
        largest = float(torch.linalg.vector_norm(gradient, math.inf)) if gradient.numel() else 0.0
        norm = largest
        if 0 < largest < math.inf:
            precise = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
            norm *= float((precise / largest).norm())
        self._log.rows["gradients"].frombytes(_gradient_row(time, weight, norm))

    def _keep_first_value(self, tensor: Tensor, label: int, weight: int) -> None:
        if self._copied_bytes > self._prune_at:
            self._forget_dead_weights()
        self._first_values[label, weight] = tensor.detach().clone()
        self._copied_bytes += tensor.nbytes
        self._log.notes.first_norms.append(FirstNorm(label, weight, float(tensor.float().norm())))

    def _forget_dead_weights(self) -> None:
        """Drop the copies of weights that are gone. Doing so whenever the copies have doubled keeps the cost linear."""
        for label, weight in list(self._first_values):
            if weight != NONE and not self._graphs.weights.is_alive(weight):
                del self._first_values[label, weight]
        self._copied_bytes = sum(first.nbytes for first in self._first_values.values())
        self._prune_at = 2 * self._copied_bytes


def _namespaces(location: Location, frame: FrameType) -> list[dict[str, Any]]:
    """Return the variables of each of the user's frames, from the innermost out."""
    frames = [live for outer, live in live_frames(location, frame) if outer.call.origin.user]
    return [{**live.f_globals, **local_values(live)} for live in frames]


def _labelled(label: str, value: object) -> list[tuple[str, Tensor]]:
    """Return the tensors in a value, each with the expression that gives it."""
    if isinstance(value, Tensor):
        return [(label, value)]
    if isinstance(value, (tuple, list)):
        return [found for i, part in enumerate(value[:8]) for found in _labelled(f"{label}[{i}]", part)]
    return []
