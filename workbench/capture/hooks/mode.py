"""The function mode through which every call to torch passes.

Each call is located, made, and logged. `_call_and_log` does that for any call, in plain steps. But most calls only compute
a new tensor on the recorded thread, and for those `__torch_function__` has the same steps written out, without what they
do not need. The user's call is never inside one of our `try` blocks for faults, so that its exceptions pass untouched and
ours never reach the user.
"""

from collections.abc import Callable
from sys import _getframe, gettrace
from threading import get_ident
from types import FrameType
from typing import Any
from weakref import ref as weak_reference

import numpy as np
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from workbench.capture import autograd_errors, compat
from workbench.capture.compat import next_sequence_nr, saved_tensor_hooks
from workbench.capture.events.call_kinds import CallKind, CallKinds
from workbench.capture.events.carried import CarriedTensors
from workbench.capture.events.detaches import Detaches
from workbench.capture.events.failures import log_inference_operand
from workbench.capture.events.refusals import log_refusal
from workbench.capture.events.writes import PendingWrite, Writes, named_targets, updates_statistics
from workbench.capture.live.memory import may_be_shared
from workbench.capture.live.other_threads import nodes_of
from workbench.capture.live.saves import tensors_in
from workbench.capture.periodic import PeriodicTasks
from workbench.capture.program.stacks import Location, stand_in_for
from workbench.capture.state import State
from workbench.capture.tracebacks import start_at_users_frame
from workbench.trace.records import Moment
from workbench.trace.tables import NONE, node_id, nodes_before

# Looking a member up on its enum takes too long for the path that every call takes.
_IGNORED = CallKind.IGNORED
_GRAD = CallKind.GRAD
_PURE = CallKind.PURE
_DETACH = CallKind.DETACH
_ARRAY = np.ndarray
_MAY_WRITE = {CallKind.PURE, CallKind.UNKNOWN, CallKind.WRITE, CallKind.UNVERSIONED_WRITE, CallKind.NORM}
_MAY_DROP_A_GRAPH = {CallKind.PURE, CallKind.UNKNOWN}
_HARMLESS_OPERANDS = {Parameter, int, float, bool, slice, type(None)}
_DETACHING_CALLS = {CallKind.DETACH: "detach", CallKind.DATA: ".data", CallKind.TO_NUMBER: ".item()"}
_CALLS_BETWEEN_TASKS = 2_048
_NO_KEYWORDS: dict[str, Any] = {}


def _call(func: Any, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


class RecordingMode(TorchFunctionMode):
    def __init__(
        self, state: State, writes: Writes, carried: CarriedTensors, detaches: Detaches, periodic_tasks: PeriodicTasks
    ) -> None:
        super().__init__()
        self._state = state
        self._writes = writes
        self._carried = carried
        self._detaches = detaches
        self._periodic_tasks = periodic_tasks
        self._kinds = CallKinds()
        self._calls_until_tasks = _CALLS_BETWEEN_TASKS

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Make a call to torch, and log it. This is one long function because each further call would slow every run."""
        kind = self._kinds[func]
        if kind is _IGNORED or (kind is _GRAD and type(args[0]) is Parameter):
            return func(*args, **kwargs) if kwargs else func(*args)
        state = self._state
        if not kwargs:
            kwargs = _NO_KEYWORDS
        elif kind is _PURE and (kwargs.get("out") is not None or kwargs.get("inplace", False) is not False):
            kind = CallKind.UNKNOWN
        # While another thread may be logging too, the lock is needed.
        is_alone = state.active and not state.watched_threads and not state.enclosing_sites
        if kind is not _PURE or not is_alone or get_ident() != state.log.thread:
            try:
                return self._call_and_log(func, kind, args, kwargs, _getframe(1))
            except Exception as error:
                if not state.on_recorded_thread():  # `DataParallel` puts the traceback into its message
                    start_at_users_frame(error)
                raise

        try:
            frame = _getframe(1)
            nodes = state.nodes
            first_node = next_sequence_nr()
            has_seen_all_nodes = first_node == nodes.base_number + len(nodes.sites)
            location = state.loops.visit(frame) if has_seen_all_nodes else state.locate(frame)
            forward = location.forward
            if forward is None or gettrace() is not None:
                forward = self._forwarder(location, frame)
        except Exception:
            state.stop_after_own_error()
            forward = _call

        try:
            result = forward(func, args, kwargs)
        except RuntimeError as error:
            self._failed(error, func, kind, args, kwargs, location if state.active else None, frame)
            raise
        if not state.active:
            return result

        try:
            nodes_made = next_sequence_nr() - first_node
            if nodes_made:
                live_tensors = state.live_tensors
                if nodes_made == 1 and type(result) is Tensor:
                    nodes.sites.append(location.site)
                    nodes.operations.append(nodes.operation_of[type(result.grad_fn)])
                    live_tensors.recent.append(weak_reference(result))
                else:
                    self._log_results(first_node + nodes_made, args, result, location)
                # A closer look is needed unless each operand is a number, or a new tensor that NumPy cannot share.
                needs_look = state.silent.shared_at or saved_tensor_hooks(False)
                survivors = live_tensors.survivors
                for arg in args:
                    arg_type = type(arg)
                    if arg_type is Tensor:
                        if id(arg) in survivors or (not arg.requires_grad and may_be_shared(arg)):
                            needs_look = True
                    elif arg_type not in _HARMLESS_OPERANDS:
                        needs_look = True
                if needs_look:
                    self._look_at_operands(args, nodes_made, location, frame)
            elif location not in self._detaches.settled:
                with compat.no_torch_function():
                    self._detaches.after_untracked_call(func, args, result, location)
            self._calls_until_tasks -= 1
            if location.needs_extra_logging or state.silent.exposed or self._calls_until_tasks <= 0:
                self._do_rare_things(func, kind, args, kwargs, result, location, frame, nodes_made)
        except Exception:
            state.stop_after_own_error()
        return result

    def _call_and_log(self, func: Any, kind: CallKind, args: Any, kwargs: Any, frame: FrameType) -> Any:
        """Make and log a call of any kind, on any thread."""
        state = self._state
        if not state.active:
            compat.remove_mode_soon(self)  # a thread has outlived the recording, or an interrupt has left the mode on
            return func(*args, **kwargs)

        # Once the lines that detach are known, only the value needs following.
        is_repeated_detach = kind is _DETACH and self._detaches.repeats_left <= 0
        if is_repeated_detach and args and type(args[0]) is Tensor and not state.silent.unchecked_saves:
            result = func(*args, **kwargs)
            try:
                state.live_tensors.add_detached(result, args[0], state.log.latest)
            except Exception:
                state.stop_after_own_error()
            return result

        # Locate the call, and note how things stand if it may write.
        on_recorded_thread = get_ident() == state.log.thread
        location = None
        try:
            with state.lock, compat.no_torch_function():
                first_node = next_sequence_nr()
                operands = [] if on_recorded_thread else nodes_of(tensors_in([*args, *kwargs.values()], depth=3))
                location = state.locate(frame, operands)
                forward = self._forwarder(location, frame)
                pending = self._before(func, kind, args, kwargs, location)
        except Exception:
            state.stop_after_own_error()
            forward = _call

        try:
            result = forward(func, args, kwargs)
        except RuntimeError as error:
            self._failed(error, func, kind, args, kwargs, location, frame)
            raise
        if location is None or not state.active:
            return result

        try:
            with state.lock, compat.no_torch_function():
                nodes_made = next_sequence_nr() - first_node
                if nodes_made:
                    if on_recorded_thread:
                        self._log_results(first_node + nodes_made, args, result, location)
                    else:
                        self._log_on_other_thread(nodes_made, pending, result, location)
                    self._look_at_operands(args, nodes_made, location, frame)
                elif kind in _MAY_DROP_A_GRAPH and location not in self._detaches.settled:
                    self._detaches.after_untracked_call(func, args, result, location)
                self._after(pending, kind, args, result, location, frame, nodes_made)
                self._calls_until_tasks -= 1
                self._do_rare_things(func, kind, args, kwargs, result, location, frame, nodes_made)
        except Exception:
            state.stop_after_own_error()
        return result

    def _forwarder(self, location: Location, frame: FrameType) -> Callable[[Any, Any, Any], Any]:
        """Return the function through which to make a call."""
        forward = location.forward or self._prepare(location, frame)
        if gettrace() is not None and not self._state.stacks.tracer:
            return _call  # a debugger would stop at the stand-in as if it were the user's line
        return forward

    def _prepare(self, location: Location, frame: FrameType) -> Callable[[Any, Any, Any], Any]:
        """Return the function through which to make a call, at a location that keeps none."""
        if location.stand_in is None:
            functions = (compat.CUSTOM_FUNCTION, compat.CHECKPOINT, compat.LOSS_SCALING, compat.SCALERS_STEP)
            is_notable = any(location.caller_of(*function) for function in functions)
            location.needs_extra_logging = is_notable or self._state.non_finite_values.enabled
            if compat.debugger_is_attached():
                location.forward = _call
                return _call
        return stand_in_for(location, frame)

    def _log_results(self, end: int, args: Any, result: object, location: Location) -> None:
        """Give a site to the nodes of a call on the recorded thread, and follow the tensors that it returns."""
        state = self._state
        state.nodes.assign_site(end, location.site)
        if type(result) is Tensor and result._base is None:
            state.nodes.note_operation(result.grad_fn)
            state.live_tensors.recent.append(weak_reference(result))
            return
        with compat.no_torch_function():
            for tensor in tensors_in(result):
                node = compat.node_of(tensor)
                if node is not None:
                    state.nodes.note_operation(node)
                    state.live_tensors.recent.append(weak_reference(tensor))
            if location not in self._detaches.settled:
                self._detaches.after_several_results(args, result, location)

    def _log_on_other_thread(self, nodes_made: int, pending: object, result: object, location: Location) -> None:
        """Give ids and a site to the nodes of a call that was not made on the recorded thread."""
        written = [target.tensor for target in pending.targets] if type(pending) is PendingWrite else []
        self._state.other_threads.after_call(tensors_in(result) + written, nodes_made, location.site)
        self._state.live_tensors.add(result)

    def _look_at_operands(self, args: Any, nodes_made: int, location: Location, frame: FrameType) -> None:
        """Look for operands that have outlived a backward, and for those that can change with no version moving."""
        state = self._state
        silent = state.silent
        survivors = state.live_tensors.survivors
        carried: list[Any] = []
        shared: list[Tensor] = []
        has_array = False
        for arg in args:
            arg_type = type(arg)
            if arg_type is list or arg_type is tuple:
                if not survivors.keys().isdisjoint(map(id, arg)):
                    carried += arg
            elif id(arg) in survivors:
                carried.append(arg)
            if arg_type is Tensor and not arg.requires_grad and may_be_shared(arg):
                shared.append(arg)
            elif arg_type is _ARRAY:
                has_array = True
        has_hooks = bool(saved_tensor_hooks(False))
        silent.unchecked_saves |= has_hooks
        if silent.shared_at or has_hooks:
            shared = tensors_in(args)
        if not (carried or shared or has_array):
            return
        with compat.no_torch_function():
            if carried:
                self._carried.log_reads(carried, location, frame, node_id(state.nodes.end() - nodes_made))
            if has_array:
                silent.index(location.site)
            elif shared and (exposed := list(filter(silent.is_exposed, shared))):
                silent.after_call_on_shared(exposed, nodes_made, location.site)

    def _do_rare_things(
        self,
        func: Any,
        kind: CallKind,
        args: Any,
        kwargs: Any,
        result: Any,
        location: Location,
        frame: FrameType,
        nodes_made: int,
    ) -> None:
        """Do what is due after a call at only a few locations, or only now and then."""
        state = self._state
        if location.needs_extra_logging:
            with compat.no_torch_function():
                self._log_extra(func, kind, args, kwargs, result, location, nodes_made)
                if state.non_finite_values.enabled and kind in _MAY_WRITE:
                    self._check_values(func, [*args, *kwargs.values()], result, location, frame)
        if state.silent.exposed and state.on_recorded_thread():
            with compat.no_torch_function():
                state.line_tracer.update(frame, location.site)
        if self._calls_until_tasks <= 0:
            self._calls_until_tasks = _CALLS_BETWEEN_TASKS
            self._periodic_tasks.run()

    def _before(self, func: Any, kind: CallKind, args: Any, kwargs: Any, location: Location) -> Any:
        """Return what `_after` will need to log a write, or None if the call makes none."""
        if kind in _MAY_WRITE:
            return None if kind is _PURE else self._writes.before(func, kind, args, kwargs, location.site)
        if kind is CallKind.SET_DATA:
            if isinstance(args[1], Tensor) and compat.node_of(args[1]) is not None:
                self._detaches.log(args[1], ".data", location)
            return self._writes.before_replacing_data(args[0], location)
        if kind is CallKind.FLATTEN and args:
            return self._state.weights.before_moving(args[0])
        return None

    def _after(
        self,
        pending: Any,
        kind: CallKind,
        args: Any,
        result: Any,
        location: Location,
        frame: FrameType,
        nodes_made: int,
    ) -> None:
        """Log a call that wrote, detached, or gave a tensor's memory another owner."""
        state = self._state
        if type(pending) is PendingWrite:
            self._writes.after(pending, location, frame, nodes_made)
        elif pending:
            pending()
        elif kind in _DETACHING_CALLS and args:
            self._detaches.log(args[0], _DETACHING_CALLS[kind], location)
            if kind is CallKind.DATA:
                state.live_tensors.add_data_alias(result)
            if kind is not CallKind.TO_NUMBER:
                state.live_tensors.add_detached(result, args[0], state.log.now())
        elif kind is CallKind.SHARE_MEMORY:
            state.silent.note_shared(args[0], location.site)
        elif kind is CallKind.REQUIRE_GRAD and may_be_shared(args[0]) and type(args[0]) is Tensor:
            state.silent.note_shared(args[0], NONE)
        elif kind is CallKind.UNSAFE_VIEW:
            state.silent.unsafe_views = True

    def _log_extra(
        self, func: Any, kind: CallKind, args: Any, kwargs: Any, result: Any, location: Location, nodes_made: int
    ) -> None:
        """Log what matters of a call inside a custom function, a gradient scaler or a checkpoint."""
        state = self._state
        if location.caller_of(*compat.CUSTOM_FUNCTION) and type(result) is Tensor and not result.requires_grad:
            state.live_tensors.recent.append(weak_reference(result))  # it gets its node if `forward` returns it
        if location.caller_of(*compat.LOSS_SCALING):
            state.loss_is_scaled = True
            if nodes_made and len(args) == 2 and type(args[1]) is Tensor:  # the product of the loss and the scale
                state.loss_scale = args[1]
            return
        if kind is CallKind.TO_NUMBER and location.caller_of(*compat.SCALERS_STEP) and result:
            state.use_nan_hooks = True  # the step is skipped, and the next backward will show why
        in_checkpoint = location.caller_of(*compat.CHECKPOINT) is not None
        if not in_checkpoint or named_targets(kind, args, kwargs):
            return
        if state.watched_threads:  # the node before or after this call may be another thread's
            return
        state.silent.unchecked_saves = True
        if kind is CallKind.NORM and updates_statistics(kwargs):  # training does not read the running statistics
            operands = [*args[:1], kwargs.get("weight"), kwargs.get("bias")]
        else:
            operands = [*args, *kwargs.values()]
        # A reentrant checkpoint has one node, made just before. Otherwise the call's own node, or the next, will do.
        sequence_nr = nodes_before(state.log.now())
        if nodes_made or location.caller_of(*compat.REENTRANT_CHECKPOINT):
            sequence_nr -= 1
        name = getattr(func, "__name__", "")
        state.hidden.add_checkpointed(node_id(sequence_nr), name, tensors_in(operands), result, location.site)

    def _check_values(self, func: Any, arguments: list[Any], result: Any, location: Location, frame: FrameType) -> None:
        """Follow the values of a forward pass that are not finite."""
        state = self._state
        if compat.in_func_transform() or compat.is_capturing_graph() or compat.inside_backward():
            return
        if location.caller_of(*compat.LOSS_SCALING) and not state.non_finite_values.origin_of(tensors_in(arguments)):
            return  # an overflow that begins here is the scaler's business

        def names_of(tensor: Tensor) -> list[str]:
            return list(state.scopes(location, frame).of_storage(compat.storage_of(tensor)))

        made = Moment(state.log.now(), location.site)
        state.non_finite_values.after_call(getattr(func, "__name__", ""), arguments, result, made, names_of)

    def _failed(
        self,
        error: RuntimeError,
        func: Any,
        kind: CallKind,
        args: Any,
        kwargs: Any,
        location: Location | None,
        frame: FrameType,
    ) -> None:
        """Log the nodes of a call that raised, and the refusal if it was one."""
        state = self._state
        if location is None or not state.active:
            return
        try:
            with state.lock, compat.no_torch_function():
                if state.on_recorded_thread():
                    state.nodes.assign_site(next_sequence_nr(), location.site)
                if autograd_errors.is_refused_write(error):
                    targets = named_targets(kind, args, kwargs)
                    operands = tensors_in([*args, *kwargs.values()])
                    scopes = state.scopes(location, frame)
                    log_refusal(state, getattr(func, "__name__", ""), targets, operands, location, scopes)
                elif autograd_errors.failure_reason(error) == "inference":
                    log_inference_operand(state, tensors_in([*args, *kwargs.values()]), location, frame)
        except Exception:
            state.stop_after_own_error()
