"""Runs torch's own optimizers without the mode, and logs a step as one event: their calls outnumber a small model's.

The logging sits on the function that does the update, which every step reaches and no closure does. The patches on
`step` and `zero_grad` only save time, and stand aside whenever the user's code could run inside.
"""

import sys
from threading import get_ident
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from workbench.capture import compat
from workbench.capture.hooks.mode import RecordingMode
from workbench.capture.hooks.patch import Function, Method, Patch
from workbench.capture.program.names import local_values
from workbench.capture.state import State
from workbench.trace.tables import NONE, Wrote

_STEP, _UNVERSIONED_STEP = int(Wrote.STEP), int(Wrote.STEP | Wrote.UNVERSIONED)


class _Step(NamedTuple):
    site: int
    time: int
    parameters: list[tuple[Tensor, int, int]]
    """Each with its weight, and its version before the step."""


class Optimizers:
    def __init__(self, state: State, mode: RecordingMode) -> None:
        self._state = state
        self._mode = mode
        self._stepping: set[int] = set()
        """The threads whose mode a `step` has taken off."""
        self._known: set[int] = set()
        self.patches = [Patch(module, name, self._around_update) for module, name in compat.optimizer_functions()]
        self.patches.append(Patch(Optimizer, "zero_grad", self._around_zero_grad))

    def _around_zero_grad(self, original: Function) -> Method:
        def zero_grad(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            removed = not args and kwargs.get("set_to_none", True) and compat.remove_mode(self._mode)
            try:
                return original(optimizer, *args, **kwargs)
            finally:
                if removed:
                    compat.insert_mode(self._mode)

        return Method(original, zero_grad)

    def _around_step(self, original: Function) -> Method:
        def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if args or kwargs or compat.has_step_hooks(optimizer) or not compat.remove_mode(self._mode):
                return original(optimizer, *args, **kwargs)
            self._stepping.add(get_ident())
            try:
                return original(optimizer)
            finally:
                self._stepping.discard(get_ident())
                compat.insert_mode(self._mode)

        return Method(original, step)

    def _around_update(self, original: Function) -> Function:
        state, name = self._state, original.__name__

        def update(*args: Any, **kwargs: Any) -> Any:
            removed = compat.remove_mode(self._mode)
            try:
                watched = args and (removed or get_ident() in self._stepping)
                begun = watched and state.guarded(self._begin, sys._getframe(), args[0])
                result = original(*args, **kwargs)
                if begun:
                    state.guarded(self._end, begun, name, kwargs.get("lr"))
                return result
            finally:
                if removed:
                    compat.insert_mode(self._mode)

        return update

    def _begin(self, frame: FrameType, parameters: Any) -> _Step:
        state, caller = self._state, frame.f_back
        if caller and id(caller.f_code) not in self._known:
            self._known.add(id(caller.f_code))
            self._patch_step(type(local_values(caller).get("self")))
        place = state.arrive(frame := compat.outside_optimizer(frame))  # the frames in between tell nothing
        step = _Step(place.site, state.log.now(), [(p, state.weights.add(p), p._version) for p in parameters])
        if state.probes.expressions or state.probes.values:
            state.probes.sample(place, frame)
            self._measure(step)
        return step

    def _patch_step(self, kind: type) -> None:
        """Only now, since torch itself wraps `step` when the first optimizer of a class is built."""
        if kind.__module__.startswith("torch.optim.") and all(patch.owner is not kind for patch in self.patches):
            self.patches.append(Patch(kind, "step", self._around_step))
            self.patches[-1].apply()

    def _measure(self, step: _Step) -> None:
        for tensor, weight, _ in step.parameters if self._state.probes.values else ():
            self._state.probes.measure(tensor, NONE, weight, step.time)

    def _end(self, step: _Step, name: str, rate: object) -> None:
        state, (site, time, parameters) = self._state, step
        state.account_for_nodes(site=site)  # a differentiable optimizer makes nodes
        call, versions, stepped = state.log.word(name), state.weights.versions, []
        rows: list[int] = []
        for tensor, weight, before in parameters:
            after = tensor._version
            if weight != NONE:
                if versions[weight] != before:
                    state.weights.check_version(weight, before, NONE, time - 1)
                versions[weight] = after
            flags = _STEP if after != before else _UNVERSIONED_STEP
            rows += (time, time, 1, site, call, compat.storage_of(tensor), weight, before, after, flags, 0)
            stepped.append((tensor, after != before))
        state.log.rows["writes"].fromlist(rows)
        state.log.notes.write_count += len(parameters)
        self._measure(step)
        if isinstance(rate, Tensor) or rate != 0:
            state.silent.after_step(stepped, time, site, name)
