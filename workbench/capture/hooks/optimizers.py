"""Runs torch's own optimizers without the mode: their calls outnumber a small model's.

The logging sits on the function that does the update, which every step reaches and no closure does. The patches on
`step` and `zero_grad` only save time, and stand aside whenever the user's code could run inside.
"""

import sys
from threading import get_ident
from types import FrameType
from typing import Any

from torch.optim import Optimizer

from workbench.capture import compat
from workbench.capture.events.steps import Step
from workbench.capture.hooks.mode import RecordingMode
from workbench.capture.hooks.patch import Function, Method, Patch, StepMethod
from workbench.capture.program.names import local_values
from workbench.capture.state import State
from workbench.trace.waypoints import Phase


class Optimizers:
    def __init__(self, state: State, mode: RecordingMode) -> None:
        self._state = state
        self._mode = mode
        self._stepping: dict[int, tuple[FrameType, Optimizer]] = {}
        """For each thread on which a patched `step` is running, its frame and optimizer. Inner frames tell nothing."""
        self._seen_callers: set[int] = set()
        self.patches = [Patch(module, name, self._around_update) for module, name in compat.optimizer_functions()]
        self.patches.append(Patch(Optimizer, "zero_grad", self._around_zero_grad))

    def _around_zero_grad(self, original: Function) -> Method:
        def zero_grad(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            writes_nothing = not args and kwargs.get("set_to_none", True)
            removed = writes_nothing and compat.remove_mode(self._mode)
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
            self._stepping[get_ident()] = (sys._getframe(), optimizer)
            try:
                return original(optimizer)
            finally:
                self._stepping.pop(get_ident(), None)
                compat.insert_mode(self._mode)

        return StepMethod(original, step)

    def _around_update(self, original: Function) -> Function:
        state = self._state

        def update(*args: Any, **kwargs: Any) -> Any:
            removed = compat.remove_mode(self._mode)
            try:
                step = None
                if args and get_ident() in self._stepping:
                    step = state.guarded(self._begin_patched_step, args[0])
                elif args and removed:
                    step = state.guarded(self._begin_unpatched_step, sys._getframe(), args[0])
                result = original(*args, **kwargs)
                if step:
                    state.guarded(step.end, original.__name__, kwargs.get("lr"))
                    if state.on_phase:
                        state.on_phase(Phase.STEP)
                return result
            finally:
                if removed:
                    compat.insert_mode(self._mode)

        return update

    def _begin_patched_step(self, parameters: Any) -> Step:
        frame, optimizer = self._stepping[get_ident()]
        return Step(self._state, frame, parameters, optimizer)

    def _begin_unpatched_step(self, frame: FrameType, parameters: Any) -> Step:
        """Begin a step that came by no patch of ours, as the first of each class of optimizer does."""
        caller = frame.f_back
        optimizer = local_values(caller).get("self") if caller else None
        if caller and id(caller.f_code) not in self._seen_callers:
            self._seen_callers.add(id(caller.f_code))
            self._patch_step(type(optimizer))
        return Step(self._state, compat.outside_optimizer(frame), parameters, optimizer)

    def _patch_step(self, kind: type) -> None:
        """Patch a class's `step`. This has to wait, since torch wraps it when the first such optimizer is built."""
        if kind.__module__.startswith("torch.optim.") and all(patch.owner is not kind for patch in self.patches):
            self.patches.append(Patch(kind, "step", self._around_step))
            self.patches[-1].apply()
