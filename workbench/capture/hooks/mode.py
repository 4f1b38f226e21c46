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
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from workbench.capture import autograd_errors, compat
from workbench.capture.compat import next_sequence_nr, saved_tensor_hooks
from workbench.capture.detail.call_kinds import CallKind, CallKinds, classify
from workbench.capture.detail.carried import CarriedTensors
from workbench.capture.detail.detaches import Detaches
from workbench.capture.detail.line_tracer import LineTracer
from workbench.capture.detail.refusals import log_refusal
from workbench.capture.detail.wrapped_functions import torchs_own
from workbench.capture.detail.writes import PendingWrite, Writes, named_targets, updates_statistics
from workbench.capture.hooks.tripwires import Need, Tripwires
from workbench.capture.live.memory import may_be_shared
from workbench.capture.live.other_threads import nodes_of
from workbench.capture.live.saves import tensors_in
from workbench.capture.parts import Parts, RecorderPart
from workbench.capture.periodic import PeriodicTasks
from workbench.capture.probe import Probe, Probes, TorchCall
from workbench.capture.program.stacks import Location, stand_in_for
from workbench.capture.tracebacks import start_at_users_frame
from workbench.trace.records import Failure, Moment
from workbench.trace.tables import NONE, node_id, nodes_before

# Looking a member up on its enum takes too long for the path that every call takes.
_IGNORED = CallKind.IGNORED
_FOREIGN = CallKind.FOREIGN
_GRAD = CallKind.GRAD
_PURE = CallKind.PURE
_TENSOR = torch.tensor
_ARRAY = np.ndarray
_MAY_WRITE = {CallKind.PURE, CallKind.UNKNOWN, CallKind.WRITE, CallKind.UNVERSIONED_WRITE, CallKind.NORM}
_MAY_DROP_A_GRAPH = {CallKind.PURE, CallKind.UNKNOWN}
_ONLY_READ = {CallKind.PURE, CallKind.UNKNOWN, CallKind.GRAD, CallKind.TO_NUMBER, CallKind.DETACH}
"""Calls of the other kinds are followed at rest, and these only if they write or are told to."""
_WITHOUT_GRAPH = {int, float, bool, str, slice, type(None), torch.dtype, torch.device, torch.Size, np.ndarray}
_HARMLESS_OPERANDS = {Parameter, int, float, bool, slice, type(None)}
_DETACHING_CALLS = {CallKind.DETACH: "detach", CallKind.DATA: ".data", CallKind.TO_NUMBER: ".item()"}
_CALLS_BETWEEN_TASKS = 2_048
_NO_KEYWORDS: dict[str, Any] = {}


def _call(func: Any, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


class RecordingMode(RecorderPart, TorchFunctionMode):
    def __init__(self, parts: Parts, probes: Probes, tripwires: Tripwires, periodic_tasks: PeriodicTasks) -> None:
        super().__init__(parts)
        self._parts = parts
        self._probes = probes
        self._tripwires = tripwires
        self._periodic_tasks = periodic_tasks
        self._writes = Writes(parts, probes)
        self._carried = CarriedTensors(parts)
        self.detaches = Detaches(parts)
        self.line_tracer = LineTracer(parts)
        self._kinds = CallKinds()
        tripwires.mode = self
        tripwires.code_without_mode.add(id(RecordingMode.__torch_function__.__code__))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Make a call to torch, and log it. This is one long function because each further call would slow every run."""
        kind = self._kinds[func]
        if kind is _FOREIGN:
            func = torchs_own(func, _getframe(1))
            kind = classify(func)
        if kind is _IGNORED or (kind is _GRAD and type(args[0]) is Parameter):
            return func(*args, **kwargs) if kwargs else func(*args)
        if func is _TENSOR and args and type(args[0]) is float and not self._schedule.wants_results:
            return func(*args, **kwargs) if kwargs else func(*args)  # scalar code makes such constants by the million
        guard = self._guard
        if not kwargs:
            kwargs = _NO_KEYWORDS
        elif kind is _PURE and (kwargs.get("out") is not None or kwargs.get("inplace", False) is not False):
            kind = CallKind.UNKNOWN
        position = self._position
        # While another thread may be logging too, the lock is needed.
        is_alone = guard.active and not guard.watched_threads and not position.enclosing_sites
        if kind is not _PURE or not is_alone or get_ident() != self._log.thread:
            try:
                return self._call_and_log(func, kind, args, kwargs, _getframe(1))
            except Exception as error:
                if not self._log.on_recorded_thread():  # `DataParallel` puts the traceback into its message
                    start_at_users_frame(error)
                raise

        graphs = self._graphs
        try:
            frame = _getframe(1)
            nodes = graphs.nodes
            first_node = next_sequence_nr()
            has_seen_all_nodes = first_node == nodes.base_number + len(nodes.sites)
            location = position.loops.visit(frame) if has_seen_all_nodes else position.locate(frame)
            forward = location.forward
            if forward is None or gettrace() is not None:
                forward = self._forwarder(location, frame)
        except Exception:
            guard.stop_after_own_error()
            forward = _call

        try:
            result = forward(func, args, kwargs)
        except RuntimeError as error:
            if guard.active:
                guard.run(self._log_failure, error, func, kind, args, kwargs, location, frame)
            raise
        if not guard.active:
            return result

        try:
            nodes_made = next_sequence_nr() - first_node
            if nodes_made:
                live_tensors = graphs.live_tensors
                if nodes_made == 1 and type(result) is Tensor:
                    nodes.sites.append(location.site)
                    nodes.operations.append(nodes.operation_of[type(result.grad_fn)])
                    live_tensors.recent.append(weak_reference(result))
                else:
                    self._log_results(first_node + nodes_made, result, location)
                # A closer look is needed unless each operand is a number, or a new tensor that NumPy cannot share.
                needs_look = graphs.silent.shared_at or saved_tensor_hooks(False)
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
            else:
                for arg in args:
                    if arg.requires_grad if type(arg) is Tensor else type(arg) not in _WITHOUT_GRAPH:
                        self.detaches.after_untracked_call(func, args, result, location)
                        break
            schedule = self._schedule
            schedule.calls += 1
            is_rare = location.needs_extra_logging or schedule.wants_results or graphs.silent.exposed
            if is_rare or not schedule.calls % _CALLS_BETWEEN_TASKS:
                with compat.no_torch_function():
                    self._do_rare_things(func, kind, args, kwargs, result, location, frame, nodes_made)
        except Exception:
            guard.stop_after_own_error()
        return result

    def _call_and_log(self, func: Any, kind: CallKind, args: Any, kwargs: Any, frame: FrameType) -> Any:
        """Make and log a call of any kind, on any thread."""
        if not self._guard.active:
            compat.remove_mode_soon(self)  # a thread has outlived the recording, or an interrupt has left the mode on
            return func(*args, **kwargs)

        # Locate the call, and note how things stand if it may write.
        on_recorded_thread = get_ident() == self._log.thread
        location = None
        try:
            with self._guard.lock, compat.no_torch_function():
                first_node = next_sequence_nr()
                operands = [] if on_recorded_thread else nodes_of(tensors_in([*args, *kwargs.values()], depth=3))
                location = self._position.locate(frame, operands)
                forward = self._forwarder(location, frame)
                pending = self._before(func, kind, args, kwargs, location)
        except Exception:
            self._guard.stop_after_own_error()
            forward = _call

        try:
            result = forward(func, args, kwargs)
        except RuntimeError as error:
            if location is not None:
                self._guard.run(self._log_failure, error, func, kind, args, kwargs, location, frame)
            raise
        if location is None or not self._guard.active:
            return result

        try:
            with self._guard.lock, compat.no_torch_function():
                nodes_made = next_sequence_nr() - first_node
                if nodes_made:
                    if on_recorded_thread:
                        self._log_results(first_node + nodes_made, result, location)
                    else:
                        self._log_on_other_thread(nodes_made, pending, result, location)
                    self._look_at_operands(args, nodes_made, location, frame)
                elif kind in _MAY_DROP_A_GRAPH:
                    self.detaches.after_untracked_call(func, args, result, location)
                has_written = self._after(pending, kind, args, result, location, frame, nodes_made)
                if has_written or kind not in _ONLY_READ or kwargs.get("inplace") is True:
                    self._tripwires.follow(location)
                self._schedule.calls += 1
                self._do_rare_things(func, kind, args, kwargs, result, location, frame, nodes_made)
        except Exception:
            self._guard.stop_after_own_error()
        return result

    def _forwarder(self, location: Location, frame: FrameType) -> Callable[[Any, Any, Any], Any]:
        """Return the function through which to make a call."""
        forward = location.forward or self._prepare(location, frame)
        if gettrace() is not None and not self._position.stacks.tracer:
            return _call  # a debugger would stop at the stand-in as if it were the user's line
        return forward

    def _prepare(self, location: Location, frame: FrameType) -> Callable[[Any, Any, Any], Any]:
        """Return the function through which to make a call, at a location that keeps none."""
        if location.stand_in is None:
            functions = (compat.CUSTOM_FUNCTION, compat.CHECKPOINT, compat.LOSS_SCALING)
            location.needs_extra_logging = any(location.caller_of(*function) for function in functions)
            self._schedule.note_new(location)
            self._probes.tell(Probe.on_new_place, location, frame)
            if compat.debugger_is_attached():
                location.forward = _call
                return _call
        return stand_in_for(location, frame)

    def _log_results(self, end: int, result: object, location: Location) -> None:
        """Give a site to the nodes of a call on the recorded thread, and follow the tensors that it returns."""
        self._graphs.nodes.assign_site(end, location.site)
        if type(result) is Tensor and compat.viewed_tensor(result) is None:
            self._graphs.nodes.note_operation(result.grad_fn)
            self._graphs.live_tensors.recent.append(weak_reference(result))
            return
        with compat.no_torch_function():
            for tensor in tensors_in(result):
                node = compat.node_of(tensor)
                if node is not None:
                    self._graphs.nodes.note_operation(node)
                    self._graphs.live_tensors.recent.append(weak_reference(tensor))
            self.detaches.after_several_results(result, location)

    def _log_on_other_thread(self, nodes_made: int, pending: object, result: object, location: Location) -> None:
        """Give ids and a site to the nodes of a call that was not made on the recorded thread."""
        written = [target.tensor for target in pending.targets] if type(pending) is PendingWrite else []
        self._graphs.other_threads.after_call(tensors_in(result) + written, nodes_made, location.site)
        self._graphs.live_tensors.add(result)

    def _look_at_operands(self, args: Any, nodes_made: int, location: Location, frame: FrameType) -> None:
        """Look for operands that have outlived a backward, and for those that can change with no version moving."""
        silent = self._graphs.silent
        survivors = self._graphs.live_tensors.survivors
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
            exposed = list(filter(silent.is_exposed, shared))
            if exposed or has_array:
                self._tripwires.follow(location, Need.EVERYTHING if has_array else Need.SHARED_OPERANDS)
            if carried:
                has_graph = self._carried.log_reads(
                    carried, location, frame, node_id(self._graphs.nodes.end() - nodes_made)
                )
                self._tripwires.follow(location, Need.STATE if has_graph else Need.DETACHED_STATE)
            if has_array:
                silent.after_call_on_shared([], nodes_made, location.site)
            elif exposed:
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
        schedule = self._schedule
        name = getattr(func, "__name__", "")
        if kind in _MAY_WRITE and (schedule.wants_results or location.caller_of(*compat.LOSS_SCALING)):
            self._probes.tell(Probe.after_call, TorchCall(name, [*args, *kwargs.values()], result, location, frame))
        if location.caller_of(*compat.CUSTOM_FUNCTION) and type(result) is Tensor and not result.requires_grad:
            self._graphs.live_tensors.recent.append(weak_reference(result))  # it gets its node if `forward` returns it
        if location.caller_of(*compat.CHECKPOINT) and not named_targets(kind, args, kwargs):
            self._log_checkpointed(name, kind, args, kwargs, result, location, nodes_made)
        if self._graphs.silent.exposed and self._log.on_recorded_thread():
            self.line_tracer.update(frame, location.site)
        if schedule.calls % _CALLS_BETWEEN_TASKS:
            return
        if schedule.is_resting:  # thinning has to wait until the round has its sites
            self._periodic_tasks.walk_new_graphs()
        else:
            self._periodic_tasks.run()

    def _before(self, func: Any, kind: CallKind, args: Any, kwargs: Any, location: Location) -> Any:
        """Return what `_after` will need to log a write, or None if the call makes none."""
        if kind in _MAY_WRITE:
            return None if kind is _PURE else self._writes.before(func, kind, args, kwargs, location.site)
        if kind is CallKind.SET_DATA:
            if isinstance(args[1], Tensor) and compat.node_of(args[1]) is not None:
                self.detaches.log(args[1], ".data", location)
            return self._writes.before_replacing_data(args[0], location)
        if kind is CallKind.FLATTEN and args:
            return self._graphs.weights.before_moving(args[0])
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
    ) -> bool:
        """Log a call that wrote, detached, or gave a tensor's memory another owner. Return whether it wrote."""
        if type(pending) is PendingWrite:
            return self._writes.after(pending, location, frame, nodes_made)
        if pending:
            pending()
        elif kind in _DETACHING_CALLS and args:
            self.detaches.log(args[0], _DETACHING_CALLS[kind], location)
            if kind is CallKind.DATA:
                self._graphs.live_tensors.add_data_alias(result)
            if kind is not CallKind.TO_NUMBER:
                self._tripwires.note_detach(location)
                self._graphs.live_tensors.add_detached(result, args[0], self._log.now())
        elif kind is CallKind.SHARE_MEMORY:
            self._graphs.silent.note_shared(args[0], location.site)
        elif kind is CallKind.REQUIRE_GRAD and may_be_shared(args[0]) and type(args[0]) is Tensor:
            self._graphs.silent.note_shared(args[0], NONE)
        elif kind is CallKind.UNSAFE_VIEW:
            self._graphs.silent.unsafe_views = True
        return False

    def _log_checkpointed(
        self, name: str, kind: CallKind, args: Any, kwargs: Any, result: Any, location: Location, nodes_made: int
    ) -> None:
        """Log what a call inside a checkpoint will read again. No node shows that, so the recorder cannot rest."""
        self._schedule.keep_watching()
        if self._guard.watched_threads:  # the node before or after this call may be another thread's
            return
        self._graphs.silent.unchecked_saves = True
        if kind is CallKind.NORM and updates_statistics(kwargs):  # training does not read the running statistics
            operands = [*args[:1], kwargs.get("weight"), kwargs.get("bias")]
        else:
            operands = [*args, *kwargs.values()]
        # A reentrant checkpoint has one node, made just before. Otherwise the call's own node, or the next, will do.
        sequence_nr = nodes_before(self._log.now())
        if nodes_made or location.caller_of(*compat.REENTRANT_CHECKPOINT):
            sequence_nr -= 1
        self._graphs.hidden.add_checkpointed(node_id(sequence_nr), name, tensors_in(operands), result, location.site)

    def _log_failure(
        self,
        error: RuntimeError,
        func: Any,
        kind: CallKind,
        args: Any,
        kwargs: Any,
        location: Location,
        frame: FrameType,
    ) -> None:
        """Log the nodes of a call that raised, and the error if it was one of autograd's."""
        self._position.assign_unseen_nodes(site=location.site)
        operands = tensors_in([*args, *kwargs.values()])
        scopes = self._position.scopes(location, frame)
        if autograd_errors.is_refused_write(error):
            self._schedule.note_new(location)
            targets = named_targets(kind, args, kwargs)
            log_refusal(self._parts, getattr(func, "__name__", ""), targets, operands, location, scopes)
        elif autograd_errors.failure_reason(error) == "inference":
            names = scopes.names_of([operand for operand in operands if operand.is_inference()])
            self._log.notes.failure = Failure("inference", Moment(self._log.now(), location.site), names)
