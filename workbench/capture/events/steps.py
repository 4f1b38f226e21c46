"""Logs an optimizer's step as one event, without a look at the many calls that it makes."""

from collections.abc import Sequence
from types import FrameType

from torch import Tensor
from torch.optim import Optimizer

from workbench.capture.compat import storage_of
from workbench.capture.log import row_packer
from workbench.capture.state import State
from workbench.trace.records import Change, Gap, Moment
from workbench.trace.tables import NONE, Wrote
from workbench.trace.waypoints import Phase

_STEP = int(Wrote.STEP)  # arithmetic on flags is slow
_UNVERSIONED_STEP = int(Wrote.STEP | Wrote.UNVERSIONED)
_write_row = row_packer("writes")


class Step:
    """An optimizer's step, which is made before the update. Do not keep one: it holds the parameters."""

    __slots__ = ("_parameters", "_site", "_state", "_time")

    def __init__(self, state: State, frame: FrameType, parameters: Sequence[Tensor], optimizer: object) -> None:
        location = state.locate(frame)
        if state.on_phase:
            state.on_phase(Phase.WRITE, written=parameters)
        self._state = state
        self._site = location.site
        self._time = state.last_step = state.log.now()
        if isinstance(optimizer, Optimizer):
            state.optimizers.note_step(optimizer, self._site, self._time, found_gradients=bool(parameters))
        # These are plain tuples, because one is made for every parameter at every step.
        self._parameters: list[tuple[Tensor, int, int, int]] = []
        for tensor in parameters:
            storage = storage_of(tensor)
            weight = state.weights.add(tensor, storage)
            self._parameters.append((tensor, storage, weight, tensor._version))
        if state.measurements.expressions or state.measurements.values:
            state.measurements.sample(location, frame)
            self._measure()

    def end(self, name: str, learning_rate: object) -> None:
        """Log the step, once the update is over."""
        state = self._state
        state.assign_unseen_nodes(site=self._site)  # a differentiable optimizer makes nodes
        moved_every_version = self._log_writes(name)
        parameters = ((tensor, weight) for tensor, _, weight, _ in self._parameters)
        state.used_gradients.after_step(Moment(self._time, self._site), parameters)
        if state.loss_is_scaled and not moved_every_version and not state.non_finite_values.enabled:
            state.log.gap(Gap("scaled"))  # a fused optimizer skips its steps out of sight
        if state.measurements.values:
            self._measure()
        may_be_silent = state.silent.unchecked_saves or not moved_every_version
        if may_be_silent and (isinstance(learning_rate, Tensor) or learning_rate != 0):
            state.silent.index(self._site)
            change = Change(self._time, self._site, name)
            for tensor, _, _, before in self._parameters:
                state.silent.after_step(tensor, tensor._version != before, change)

    def _log_writes(self, name: str) -> bool:
        """Log one write for each parameter. Return whether all their versions moved, which a fused step omits."""
        state = self._state
        time = self._time
        call = state.log.word(name)
        versions = state.weights.versions
        add_row = state.log.rows["writes"].frombytes
        moved_every_version = True
        for tensor, storage, weight, before in self._parameters:
            after = tensor._version
            if weight != NONE:
                if versions[weight] != before:
                    state.weights.check_version(weight, before, NONE, time - 1)
                versions[weight] = after
            flags = _STEP
            if after == before:
                flags = _UNVERSIONED_STEP
                moved_every_version = False
            add_row(_write_row(time, time, 1, self._site, call, storage, weight, before, after, flags, 0))
        state.log.notes.write_count += len(self._parameters)
        return moved_every_version

    def _measure(self) -> None:
        for tensor, _, weight, _ in self._parameters:
            self._state.measurements.measure(tensor, NONE, weight, self._time)
