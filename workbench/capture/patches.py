"""The few places where a function mode is not enough, or is too much.

- The engine's entry is wrapped, because a mode is off inside the call that it wraps and absent on other threads.
- An optimizer's step runs without the mode and is logged as one event, since its own calls outnumber the model's.
- Compiled regions run with the mode and all patches lifted, or the compiler would trace them and guard on them.
- `has_torch_function` answers as if the mode were not there, or the transformer fast path would be off.
- `Tensor.set_` never reaches a mode.
"""

import functools
import sys
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any

import torch

from workbench.capture import compat
from workbench.capture.backward import Backwards
from workbench.capture.mode import RecordingMode
from workbench.capture.state import State
from workbench.capture.writes import Writes
from workbench.trace.records import Gap

Function = Callable[..., Any]


class Patch:
    def __init__(self, owner: Any, name: str, wrap: Callable[[Function], Function]) -> None:
        self.owner = owner
        self.name = name
        self.inherited = name not in vars(owner)
        self.original = getattr(owner, name)
        self.replacement = functools.wraps(self.original)(wrap(self.original))

    def apply(self) -> None:
        if getattr(self.owner, self.name) is self.original:
            setattr(self.owner, self.name, self.replacement)

    def lift(self) -> None:
        """If somebody has patched over ours it has to stay, and does nothing once the recording is over."""
        if getattr(self.owner, self.name) is self.replacement:
            if self.inherited:
                delattr(self.owner, self.name)
            else:
                setattr(self.owner, self.name, self.original)


class Patches:
    def __init__(self, state: State, mode: RecordingMode, backwards: Backwards, writes: Writes) -> None:
        self._state = state
        self._mode = mode
        self._backwards = backwards
        self._writes = writes
        self._compiled_calls: dict[int, int] = {}
        """For each thread inside a compiled region, the id of the frame that entered it."""
        self._switch = Patch(*compat.COMPILER_SWITCH, self._around_compiled)
        self._fast_path = Patch(torch.overrides, "has_torch_function", self._without_mode)
        self._patches = [
            self._fast_path,
            Patch(*compat.ENGINE_ENTRY, self._around_backward),
            Patch(torch.Tensor, "set_", self._through_mode),
            *(Patch(module, name, self._around_step) for module, name in compat.optimizer_functions()),
        ]
        self._unteach: Callable[[], object] = lambda: None

    def install(self) -> None:
        self._unteach = compat.teach_torchscript(self._fast_path.replacement, self._fast_path.original)
        self._switch.apply()
        self._resume()

    def uninstall(self) -> None:
        self._suspend()
        self._switch.lift()
        self._unteach()

    def _resume(self) -> None:
        for patch in self._patches:
            patch.apply()
        compat.insert_mode(self._mode)

    def _suspend(self) -> None:
        compat.remove_mode(self._mode)
        self._state.lines.stop()
        for patch in self._patches:
            patch.lift()

    def _guarded(self, step: Function, *args: Any) -> Any:
        """Run a step of our own, so that an error in it cannot reach the user."""
        if not self._state.active:
            return None
        try:
            with compat.unobserved():
                return step(*args)
        except Exception:
            self._state.fault()
            return None

    def _around_backward(self, original: Function) -> Function:
        def backward(*args: Any, **kwargs: Any) -> Any:
            run = self._guarded(self._backwards.begin, sys._getframe(), args)
            if run is None:
                return original(*args, **kwargs)
            inserted = compat.insert_mode(self._mode)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                self._guarded(self._backwards.end, run, sys._getframe(), None, error)
                raise
            else:
                self._guarded(self._backwards.end, run, sys._getframe(), result, None)
                return result
            finally:
                if inserted:
                    compat.remove_mode(self._mode)
                if run.watch and not run.outer:
                    run.watch.detach()
                del run  # a traceback keeps this frame, which must not keep the graph

        return backward

    def _around_step(self, original: Function) -> Function:
        state, name = self._state, original.__name__

        def begin(frame: FrameType, parameters: Any) -> Any:
            place = state.arrive(frame)
            state.probes.sample(place, frame)
            return place.site, self._writes.before_step(name, list(parameters))

        def end(site: int, attempt: Any, rate: object) -> None:
            state.opaque_sites.append(site)  # a differentiable optimizer makes nodes
            state.account_for_nodes()
            state.opaque_sites.pop()
            self._writes.after_step(attempt, site, moves_values=isinstance(rate, torch.Tensor) or rate != 0)

        def step(*args: Any, **kwargs: Any) -> Any:
            if not args or not compat.remove_mode(self._mode):
                return original(*args, **kwargs)
            try:
                begun = self._guarded(begin, sys._getframe(), args[0])
                result = original(*args, **kwargs)
                if begun:
                    self._guarded(end, *begun, kwargs.get("lr"))
                return result
            finally:
                compat.insert_mode(self._mode)

        return step

    def _around_compiled(self, original: Function) -> Function:
        def switch(callback: Any) -> Any:
            frame = sys._getframe(1)
            if frame.f_code.co_name == compat.COMPILED_CALL:
                if self._compiled_calls.get(get_ident()) == id(frame):
                    del self._compiled_calls[get_ident()]
                    self._guarded(self._leave_compiled)
                    self._resume()
                elif callback is not None and self._mode in compat.modes():
                    self._compiled_calls[get_ident()] = id(frame)
                    self._guarded(self._enter_compiled, frame)
                    self._suspend()
            return original(callback)

        return switch

    def _enter_compiled(self, frame: FrameType) -> None:
        site = self._state.arrive(frame).site
        self._state.opaque_sites.append(site)
        self._state.log.gap(Gap("compiled", site=site))

    def _leave_compiled(self) -> None:
        self._state.account_for_nodes()
        self._state.opaque_sites.pop()

    def _without_mode(self, original: Function) -> Function:
        def has_torch_function(arguments: Any) -> Any:
            removed = compat.remove_mode(self._mode)
            try:
                return original(arguments)
            finally:
                if removed:
                    compat.insert_mode(self._mode)

        return has_torch_function

    def _through_mode(self, original: Function) -> Function:
        def set_(*args: Any, **kwargs: Any) -> Any:
            if not compat.modes_are_on() or not compat.remove_mode(self._mode):
                return original(*args, **kwargs)
            try:
                return self._mode.__torch_function__(original, (), args, kwargs)
            finally:
                compat.insert_mode(self._mode)

        return set_
