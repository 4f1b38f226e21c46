"""Samples the tensors that `--watch` names, as each iteration has them.

That a loop has gone round shows only at its next call to torch. By then the loop's variables have moved on, and a reset or a
validation may have run. So a training iteration is sampled at its backwards and steps, and at its writes to a watched tensor.
"""

from collections.abc import Iterator, Mapping
from itertools import dropwhile
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from workbench.capture import compat
from workbench.capture.parts import Parts
from workbench.capture.probe import Probe, RunningBackward, RunningStep
from workbench.capture.probes.measurements import MeasurementProbe
from workbench.capture.program.loops import LiveLoop
from workbench.capture.program.names import local_values
from workbench.capture.program.stacks import Location, live_frames
from workbench.options import Options
from workbench.trace.records import Gap, Moment
from workbench.trace.tables import NONE

_MOST_PARTS = 8

Variables = Mapping[str, Any]


class WatchedProbe(Probe):
    def __init__(self, parts: Parts, measurements: MeasurementProbe) -> None:
        super().__init__(parts)
        self._measurements = measurements
        self._expressions: dict[str, CodeType] = {}
        self._unseen: set[str] = set()
        self._storages: dict[str, int] = {}
        """The memory that each label had at its last sample."""
        self._backwards_at_turn: dict[LiveLoop, int] = {}
        """For each loop, how many backwards there had been as its latest iteration began."""

    @property
    def is_in_use(self) -> bool:
        return bool(self._expressions)

    def begin(self, options: Options) -> None:
        self._expressions |= {text: compile(text, "<watch>", "eval") for text in options.watch}
        self._unseen.update(options.watch)

    def on_turn(self, loop: LiveLoop, location: Location, frame: FrameType, time: int) -> None:
        """Sample for iterations without a backward. What this one has not assigned yet is still as the last one left it."""
        backwards = self._log.notes.backward_count
        last_one_lacks_samples = loop.iteration > 0 and self._backwards_at_turn.get(loop) == backwards
        self._backwards_at_turn[loop] = backwards
        if backwards and not loop.trains:
            return
        assigned = loop.call.bytecode.assigned_between(loop.span.start, location.chain[loop.call.depth].offset)
        from_loop_outwards = dropwhile(lambda pair: pair[0].call is not loop.call, live_frames(location, frame))
        spaces = _variables(from_loop_outwards)
        for text, code in self._expressions.items():
            if not assigned.isdisjoint(code.co_names):
                self._sample(text, spaces, time)
            elif last_one_lacks_samples:
                self._sample(text, spaces, time - 1)

    def before_backward(self, run: RunningBackward) -> None:
        if not self._log.notes.backward_count:
            self._measurements.start_watched_afresh()  # what came before may have been a validation
        self._sample_all(run.location, run.frame, self._log.now())

    def before_step(self, step: RunningStep) -> None:
        self._sample_all(step.location, step.frame, self._log.now())

    def after_step(self, step: RunningStep) -> None:
        self.before_step(step)

    def after_write(self, moment: Moment, call: str, tensor: Tensor, weight: int) -> None:
        if compat.storage_of(tensor) in self._storages.values():
            self._sample_all(*self._position.stacks.whereabouts(), moment.time)

    def finish(self, variables: Variables) -> None:
        """Take a last sample unless later code may have changed the variables, and log those that never gave a tensor."""
        spaces = [{**self._position.namespace, **variables}]
        last = self._position.loops.last
        loops = self._position.loops.around(last) if last else []
        ends_in_untrained_loop = (
            bool(loops) and self._backwards_at_turn.get(loops[-1]) == self._log.notes.backward_count
        )
        is_true_of_the_end = not self._backwards_at_turn or (
            ends_in_untrained_loop and not self._log.notes.backward_count
        )
        for text in self._expressions:
            if is_true_of_the_end:
                self._sample(text, spaces, self._log.now())
            if text in self._unseen and not self._evaluate(text, spaces):
                self._log.gap(Gap("watch", text))

    def tensors(self, location: Location, frame: FrameType) -> list[tuple[str, Tensor]]:
        """Return the tensors that the expressions give now, and log nothing."""
        spaces = _variables(live_frames(location, frame))
        return [found for text in self._expressions for found in self._evaluate(text, spaces)]

    def _sample_all(self, location: Location, frame: FrameType, time: int) -> None:
        spaces = _variables(live_frames(location, frame))
        for text in self._expressions:
            self._sample(text, spaces, time)

    def _sample(self, text: str, spaces: list[dict[str, Any]], time: int) -> None:
        for label, tensor in self._evaluate(text, spaces):
            self._unseen.discard(text)
            self._storages[label] = compat.storage_of(tensor)
            word = self._log.word(label)
            root = compat.node_of(tensor)
            node = 0 if root is None else self._graphs.nodes.log_graph(root)
            self._log.rows["samples"].extend((time, word, node, compat.version_of(tensor)))
            self._measurements.measure(tensor, word, NONE, time)

    def _evaluate(self, text: str, spaces: list[dict[str, Any]]) -> list[tuple[str, Tensor]]:
        """Evaluate an expression in the first of the namespaces in which it gives tensors."""
        for space in spaces:
            try:
                found = _labelled(text, eval(self._expressions[text], {}, space))
            except Exception:  # not defined here, or not yet
                continue
            if found:
                return found
        return []


def _variables(frames: Iterator[tuple[Location, FrameType]]) -> list[dict[str, Any]]:
    """Return the variables of each of the user's frames among these."""
    return [{**live.f_globals, **local_values(live)} for outer, live in frames if outer.call.origin.user]


def _labelled(label: str, value: object) -> list[tuple[str, Tensor]]:
    """Return the tensors in a value, each with the expression that gives it."""
    if isinstance(value, Tensor):
        return [(label, value)]
    if isinstance(value, (tuple, list)):
        return [found for i, part in enumerate(value[:_MOST_PARTS]) for found in _labelled(f"{label}[{i}]", part)]
    return []
