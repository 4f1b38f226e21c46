"""Hands the recorded thread to a listener at the points where the trace is whole, so that it can look and wait.

Such a point is a waypoint. Looking must change neither the program nor the final report, so a trace of the run so far is a
copy, and all that closes a recording is done to the copy.
"""

import sys
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Protocol

from torch import Tensor
from torch.nn import Parameter
from torch.nn.parameter import is_lazy

from workbench.capture import compat
from workbench.capture.checks.saved_now import SavedNow
from workbench.capture.live.summaries import reading_of
from workbench.capture.program.libraries import library_lines
from workbench.capture.program.scopes import Scopes, is_module_member
from workbench.capture.program.stacks import Location
from workbench.capture.state import State
from workbench.trace.tables import NONE, nodes_before
from workbench.trace.trace import Trace
from workbench.trace.waypoints import Phase, Readings, ThreatenedSave

_MOST_READINGS = 40
_MOST_HOLDERS_TRIED = 50


class Listener(Protocol):
    def wants(self, phase: Phase) -> bool:
        """Return whether such waypoints are of use. Iterations can be very many, and a write costs a walk of the graph."""

    def reached(self, waypoint: "Waypoint") -> None:
        """Is called on the recorded thread, and the program waits until it returns."""

    def failed(self, error: str) -> None:
        """Is given the traceback of an error in `reached`, which is not called again. The recording goes on."""


class Waypoint:
    """The program where it stands now. This is of use only during `Listener.reached`."""

    def __init__(self, state: State, phase: Phase, loop: int, threatened: ThreatenedSave | None) -> None:
        self._state = state
        self.phase = phase
        self.loop = loop
        """The loop whose iteration begins, or `NONE`."""
        self.threatened = threatened
        self.site = state.loops.last.site if state.loops.last else NONE

    def loops_around(self) -> tuple[int, ...]:
        return () if self.site == NONE else self._state.log.notes.sites[self.site].loops

    def suspect_records(self) -> int:
        """Return how many records there are of the sorts that a sound run does not have."""
        notes = self._state.log.notes
        return len(notes.conflicts) + len(notes.non_finite) + len(notes.reuses)

    def trace(self) -> Trace:
        """Return what has been recorded, without an iteration that is only just beginning."""
        state = self._state
        with state.lock:
            trace = state.log.freeze(state.nodes.table())
        trace.notes.end = state.log.latest + 1
        trace.notes.node_count = state.nodes.end() - nodes_before(trace.notes.start)
        if self.phase is not Phase.ITERATION:
            return trace
        began = trace.turns["time"][trace.turns["loop"] == self.loop][-1]
        return Trace(trace.notes, trace.tables | {"turns": trace.turns[trace.turns["time"] < began]})

    def trace_with_live_graphs(self) -> Trace:
        """Return what has been recorded, with the graphs that are alive now and the names that hold them."""
        state = self._state
        location, frame = _whereabouts(state)
        with state.lock:
            scopes = state.scopes(location, frame)
            if state.weights.unnamed or state.modules.unnamed:
                state.name_weights(scopes)
                state.modules.name(scopes)
            needed_times = set(state.log.needed_times)
            state.snapshot_live_graphs(location, frame, scopes)
            try:
                trace = self.trace()
            finally:
                state.log.notes.snapshots.pop()
                state.log.needed_times &= needed_times
        trace.notes.library_lines = library_lines(trace.notes)
        return trace

    def readings(self, search: str) -> Readings:
        """Return the tensors whose names contain a text. Without one, these are the watched tensors and the weights."""
        state = self._state
        location, frame = _whereabouts(state)
        tensors = dict(state.measurements.watched(location, frame))
        for holder, tensor in state.scopes(location, frame).names.tensors:
            is_leaf = _is_leaf(tensor)
            is_weight = isinstance(tensor, Parameter) or (is_leaf and tensor.requires_grad)
            if (search or is_weight) and not is_lazy(tensor):
                tensors[holder.name] = tensor
                if (is_leaf or tensor.retains_grad) and tensor.grad is not None:
                    tensors[f"{holder.name}.grad"] = tensor.grad
        names = [name for name in tensors if search.lower() in name.lower()]
        names.sort(key=lambda name: name != search)
        shown = [reading_of(name, tensors[name]) for name in names[:_MOST_READINGS]]
        return Readings(shown, len(names) - len(shown))


class Waypoints:
    """Connects a listener to the recorder's events."""

    def __init__(self, state: State, listener: Listener) -> None:
        self._state = state
        self._listener = listener
        self._saved_now = SavedNow(state.nodes, state.live_tensors)
        self._told_writes: set[Location | None] = set()
        """Each place that writes is told once, since a harmless one would come again in every iteration."""

    def on_phase(self, phase: Phase, loop: int = NONE, written: Sequence[Tensor] = ()) -> None:
        """Tell the listener of a waypoint. `written` is what a write is about to change."""
        state = self._state
        if not self._listener.wants(phase) or not self._is_safe_to_look():
            return
        if phase is Phase.WRITE and state.loops.last in self._told_writes:
            return
        try:
            with compat.no_torch_function():
                threatened = self._threatened_save(written) if written else None
                if threatened or phase is not Phase.WRITE:
                    self._listener.reached(Waypoint(state, phase, loop, threatened))
        except KeyboardInterrupt as interrupt:
            raise interrupt.with_traceback(None) from None  # the listener's frames mean nothing to the user
        except Exception:
            state.on_phase = None
            self._listener.failed(traceback.format_exc())

    def _is_safe_to_look(self) -> bool:
        if not self._state.active or not self._state.on_recorded_thread() or compat.inside_backward():
            return False
        return not (compat.in_func_transform() or compat.is_capturing_graph() or compat.is_jit_tracing())

    def _threatened_save(self, written: Sequence[Tensor]) -> ThreatenedSave | None:
        state = self._state
        storages = [storage for tensor in written if (storage := compat.storage_of(tensor))]
        with state.lock:
            savers = self._saved_now.savers(set(storages))
            if not savers:
                return None
            self._told_writes.add(state.loops.last)
            scopes = state.scopes(*_whereabouts(state))
            changed = [storage for storage in storages if storage in savers]
            saver = savers[changed[0]]
            names = [name for storage in changed if savers[storage] is saver for name in scopes.of_storage(storage)[:1]]
            return ThreatenedSave(
                list(dict.fromkeys(names)), state.nodes.log_graph(saver), self._holders(saver, scopes)
            )

    def _holders(self, node: compat.Node, scopes: Scopes) -> list[str]:
        """Return the variables whose graphs have a node. A module's own come first, since they tend to last."""
        with_graph = [(holder, root) for holder, tensor in scopes.names.tensors if (root := compat.node_of(tensor))]
        with_graph.sort(key=lambda entry: not is_module_member(entry[0]))
        del with_graph[_MOST_HOLDERS_TRIED:]
        return [holder.name for holder, root in with_graph if node in self._saved_now.graph([root])]


def _is_leaf(tensor: Tensor) -> bool:
    """Return `tensor.is_leaf`, without asking a view that has been written to: that would make a node, or raise."""
    is_view_in_a_graph = tensor._base is not None and tensor._base.requires_grad
    return not is_view_in_a_graph and tensor.is_leaf


def _whereabouts(state: State) -> tuple[Location, FrameType]:
    """Return a location and a frame from which the user's variables can be reached.

    It is not the caller's own frame: in one of its variables that would be a cycle, and keep the user's tensors alive.
    """
    frame = sys._getframe(2)
    return state.stacks.locate(frame, mark=False), frame
