"""Patches the few functions for which a function mode is not enough, or is too much.

- The engine's entry is wrapped, because a mode is off inside the call that it wraps and absent on other threads.
- A new thread has no mode: see `threads`.
- An optimizer's step is logged as one event: see `optimizers`.
- Compiled regions run with the mode and all patches taken off, or the compiler would trace them and guard on them.
- `has_torch_function` answers as if the mode were not there, or the transformer fast path would be off.
- `Tensor.set_` and DistributedDataParallel's broadcast of buffers never reach a mode.
- `Parameter(x)` and `Variable(x)` drop the graph of `x`, and never reach a mode either.
- `Tensor.backward` is spared the detour through the mode.
- The mode of `set_default_device` insists on the bottom of the stack as it leaves, where ours may have got on waking.
- An interrupt is dropped if it lands in the line tracer while that follows a finalizer, so it is raised again.
- `swap_tensors` refuses tensors that have weak references, so ours are dropped first.
"""

import _thread
import sys
from collections.abc import Callable
from threading import get_ident
from types import FrameType, ModuleType
from typing import Any

import torch

from workbench.capture import compat
from workbench.capture.detail.new_parameters import NewParameters
from workbench.capture.hooks import mode
from workbench.capture.hooks.mode import RecordingMode
from workbench.capture.hooks.optimizers import Optimizers
from workbench.capture.hooks.patch import Function, Method, Patch
from workbench.capture.hooks.threads import Threads
from workbench.capture.hooks.tripwires import Tripwires
from workbench.capture.parts import Parts, RecorderPart
from workbench.capture.periodic import PeriodicTasks
from workbench.capture.probe import Probe, Probes, RunningBackward
from workbench.capture.program.loops import LiveLoop
from workbench.capture.program.stacks import Location
from workbench.capture.sentinel.backward import Backwards
from workbench.capture.sentinel.rounds import Rounds
from workbench.capture.sentinel.steps import Steps
from workbench.trace.records import Gap

_ON_THE_WAY_TO_THE_ENGINE = {__file__, mode.__file__, *compat.BACKWARD_FILES}


class Patches(RecorderPart):
    def __init__(self, parts: Parts, probes: Probes) -> None:
        super().__init__(parts)
        periodic_tasks = PeriodicTasks(parts)
        rounds = Rounds(parts, periodic_tasks)
        self._probes = probes
        self._tripwires = Tripwires(parts, rounds)
        self._mode = RecordingMode(parts, probes, self._tripwires, periodic_tasks)
        self._backwards = Backwards(parts, probes, rounds)
        self._optimizers = Optimizers(parts.guard, Steps(parts, probes), self._tripwires)
        self._new_parameters = NewParameters(parts)
        self._position.loops.on_turn = self._on_turn
        self._compiled_calls: dict[int, int] = {}
        """For each thread inside a compiled region, the id of the frame that entered it."""
        self._switch = Patch(*compat.COMPILER_SWITCH, self._around_compiled)
        self._fast_path = Patch(torch.overrides, "has_torch_function", self._without_mode)
        self._patches = [
            self._fast_path,
            Patch(*compat.ENGINE_ENTRY, self._around_backward),
            Patch(torch.Tensor, "backward", lambda original: Method(original, self._without_mode(original))),
            Patch(*compat.DEVICE_MODE_EXIT, self._without_mode),
            Patch(torch.utils, "swap_tensors", self._around_swap),
            Patch(*compat.BUFFER_BROADCAST, self._around_broadcast),
            Patch(torch.Tensor, "set_", self._through_mode),
            Patch(torch.nn.Parameter, "__new__", self._around_wrapping),
            Patch(torch.autograd.Variable, "__new__", self._around_wrapping),
            Patch(sys, "unraisablehook", _keeping_interrupts),
            *Threads(parts, self._tripwires).patches,
        ]
        self._module_count = 0
        self._is_installed = False
        self._unregister_builtin: Callable[[], object] = lambda: None

    def install(self) -> None:
        self._unregister_builtin = compat.register_torchscript_builtin(
            self._fast_path.replacement, self._fast_path.original
        )
        self._switch.apply()
        self._is_installed = True
        self._module_count = len(sys.modules)
        self._resume()

    def wake(self) -> None:
        self._tripwires.wake("asked for")

    def uninstall(self) -> None:
        self._is_installed = False
        self._suspend()
        self._position.loops.on_turn = None
        self._switch.undo()
        self._unregister_builtin()
        for module in list(sys.modules.values())[self._module_count :]:  # these may have imported a patch by name
            for patch in self._patches:
                if type(module) is ModuleType and vars(module).get(patch.name) is patch.replacement:
                    setattr(module, patch.name, patch.original)

    def _resume(self) -> None:
        if self._is_installed and not self._compiled_calls:  # another thread may be in a compiled region
            for patch in (*self._patches, *self._optimizers.patches):
                patch.apply()
        compat.insert_mode(self._mode)

    def _suspend(self) -> None:
        compat.remove_mode(self._mode)
        self._mode.line_tracer.stop()
        self._tripwires.wires.remove()
        for patch in (*self._patches, *self._optimizers.patches):
            patch.undo()

    def _on_turn(self, loop: LiveLoop, location: Location, frame: FrameType, time: int) -> None:
        if loop.trains and not self._schedule.is_resting:
            self._tripwires.note_turn(loop, location, time)
        if not loop.in_module:
            self._guard.run(self._probes.tell, Probe.on_turn, loop, location, frame, time)

    def _around_backward(self, original: Function) -> Function:
        def backward(*args: Any, **kwargs: Any) -> Any:
            return self._tripwires.call_with_mode(self._run_backward, original, _backward_caller(), args, kwargs)

        return backward

    def _run_backward(self, original: Function, caller: FrameType, args: Any, kwargs: Any) -> Any:
        guard = self._guard
        run = guard.run(self._backwards.begin, caller, args)
        if run is None:
            return original(*args, **kwargs)
        try:
            if type(run) is RunningBackward:
                guard.run(self._probes.tell, Probe.before_backward, run)
            result = original(*args, **kwargs)
        except BaseException as error:
            guard.run(self._backwards.end, run, None, error)
            raise
        else:
            guard.run(self._backwards.end, run, result, None)
            return result
        finally:
            if type(run) is RunningBackward:
                self._backwards.release(run)
                if not self._graphs.silent.exposed:
                    self._mode.line_tracer.stop()
            del run  # a traceback keeps this frame, which must not keep the graph

    def _around_compiled(self, original: Function) -> Function:
        """Wrap the switch that the compiler throws on entering and on leaving a compiled region."""

        def switch(callback: Any) -> Any:
            frame = sys._getframe(1)
            if frame.f_code.co_qualname.startswith(compat.COMPILED_CALL):
                if self._compiled_calls.get(get_ident()) == id(frame):
                    del self._compiled_calls[get_ident()]
                    self._guard.run(self._leave_compiled)
                    self._resume()
                elif callback is not None and self._tripwires.is_recording_thread():
                    self._tripwires.wake(compat.COMPILED_CALL)
                    self._compiled_calls[get_ident()] = id(frame)
                    self._guard.run(self._enter_compiled, frame)
                    self._suspend()
            return original(callback)

        return switch

    def _enter_compiled(self, frame: FrameType) -> None:
        site = self._position.locate(frame).site
        self._position.enclosing_sites.append(site)
        self._log.gap(Gap("compiled", site=site))

    def _leave_compiled(self) -> None:
        self._position.assign_unseen_nodes()
        self._position.enclosing_sites.pop()

    def _without_mode(self, original: Function) -> Function:
        """Wrap a function so that it runs without the mode."""

        def call(*args: Any, **kwargs: Any) -> Any:
            removed = compat.remove_mode(self._mode)
            try:
                return original(*args, **kwargs)
            finally:
                if removed:
                    compat.insert_mode(self._mode)

        return call

    def _around_swap(self, original: Function) -> Function:
        def swap_tensors(*args: Any, **kwargs: Any) -> Any:
            self._guard.run(self._graphs.live_tensors.drop_references_to, *args, *kwargs.values())
            return original(*args, **kwargs)

        return swap_tensors

    def _around_wrapping(self, original: Function) -> Function:
        def wrap(kind: type, *args: Any, **kwargs: Any) -> Any:
            if args and type(args[0]) is torch.Tensor:
                self._guard.run(self._mode.detaches.after_wrapping, args[0], kind.__name__, sys._getframe(1))
            if kind is torch.nn.Parameter:
                self._guard.run(self._new_parameters.log, sys._getframe(1))
            return original(kind, *args, **kwargs)

        return wrap

    def _around_broadcast(self, original: Function) -> Function:
        """Wrap the broadcast so that the mode sees it as a write to the buffers."""

        def _sync_buffers(wrapper: torch.nn.Module) -> Any:
            def broadcast_buffers(buffers: list[torch.Tensor]) -> Any:
                return original(wrapper)

            return self._through_mode(broadcast_buffers)(list(wrapper.buffers()))

        return _sync_buffers

    def _through_mode(self, original: Function) -> Function:
        """Wrap a function so that its calls reach the mode, which they would not by themselves."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if not compat.modes_are_on() or not compat.remove_mode(self._mode):
                return original(*args, **kwargs)
            try:
                return self._mode.__torch_function__(original, (), args, kwargs)
            finally:
                compat.insert_mode(self._mode)

        return call


def _keeping_interrupts(original: Function) -> Function:
    def unraisablehook(dropped: Any) -> None:
        if dropped.exc_type is KeyboardInterrupt:
            _thread.start_new_thread(_thread.interrupt_main, ())  # from this thread, it would land in this very hook
        else:
            original(dropped)

    return unraisablehook


def _backward_caller() -> FrameType:
    """Return the frame that has asked for a backward. Those within tell nothing, and are others at rest than under the mode."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename in _ON_THE_WAY_TO_THE_ENGINE and frame.f_back:
        frame = frame.f_back
    return frame
