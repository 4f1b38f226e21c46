"""Wires the parts of a recorder together, and holds the steps that every kind of event shares."""

import threading
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

from torch import Tensor

from workbench.capture import compat
from workbench.capture.checks.line_tracer import LineTracer
from workbench.capture.checks.measurements import Measurements
from workbench.capture.checks.nonfinite_values import NonFiniteValues
from workbench.capture.checks.silent import SilentWrites
from workbench.capture.checks.used_gradients import UsedGradients
from workbench.capture.live.hidden_saves import HiddenSaves
from workbench.capture.live.modules import Modules
from workbench.capture.live.nodes import Nodes
from workbench.capture.live.optimizers import KnownOptimizers
from workbench.capture.live.other_threads import OtherThreads
from workbench.capture.live.tensors import LiveTensors
from workbench.capture.live.weights import Weights
from workbench.capture.log import Log
from workbench.capture.program.loops import LiveLoop, Loops
from workbench.capture.program.scopes import Scopes
from workbench.capture.program.stacks import Location, Stacks
from workbench.trace.records import Gap, Snapshot
from workbench.trace.tables import NONE, node_id, nodes_before
from workbench.trace.waypoints import Phase

_SNAPSHOT_ITERATIONS = (9, 99)
"""A graph that piles up in a function's variable is gone by the end, so live graphs are also logged in these iterations."""
_MAX_SNAPSHOT_NODES = 20_000
_MAX_SNAPSHOTS = 100
_MAX_HOLDERS = 1_000


class State:
    def __init__(self) -> None:
        self.log = log = Log()
        self.stacks = Stacks(log)
        self.loops = Loops(log, self.stacks, self._on_iteration)
        self.weights = Weights(log)
        self.optimizers = KnownOptimizers(log, self.weights)
        self.used_gradients = UsedGradients(log)
        self.nodes = Nodes(log, self.weights)
        log.nodes_logged = self.nodes.end
        self.modules = Modules(log, self.weights)
        self.stacks.on_module_call = self.modules.log_call
        self.live_tensors = LiveTensors(self.nodes)
        self.other_threads = OtherThreads(self.nodes, self.live_tensors)
        self.hidden = HiddenSaves(log, self.weights)
        self.silent = SilentWrites(log, self.stacks, self.nodes, self.live_tensors, self.hidden)
        self.line_tracer = LineTracer(log, self.stacks, self.loops, self.silent, self.stop_after_own_error)
        self.measurements = Measurements(log, self.nodes, self.weights)
        self.lock = threading.RLock()
        """Is held while logging, and never while the user's call runs."""
        self.watched_threads: set[object] = set()
        """Has an entry for each watched thread or task, from before it starts until it has ended."""
        self.active = False
        self.on_phase: Callable[..., None] | None = None
        """Is `Waypoints.on_phase` while somebody follows the run."""
        self.namespaces: list[Mapping[str, Any]] = []
        self.enclosing_sites: list[int] = []
        """The backwards and compiled calls under way, which own the nodes that were made without a call that we saw."""
        self.use_nan_hooks = False
        self.non_finite_values = NonFiniteValues()
        self.loss_is_scaled = False
        self.loss_scale: Tensor | None = None
        """The scaler's own tensor, which is read only after a backward has gone wrong."""
        self.last_backward = 0
        self.last_step = 0
        self._snapshots_taken: set[tuple[int, int]] = set()
        """Each loop and iteration in which the live graphs have been logged."""

    def restart(self) -> None:
        self.stacks.restart()
        self.loops.restart()
        self.optimizers.restart()
        self.used_gradients.restart()
        self.non_finite_values.restart()
        self.loss_scale = None
        self.modules.restart()
        self.line_tracer.renew_budget()
        self.loss_is_scaled = False
        self.last_backward = self.log.now()
        self._snapshots_taken.clear()

    def stop_after_own_error(self) -> None:
        """End the recording and log the error that is being handled. The user's code goes on."""
        self.active = False
        self.line_tracer.stop()
        self.log.gap(Gap("fault", traceback.format_exc()))

    def guarded(self, step: Callable[..., Any], *args: Any) -> Any:
        """Run a step of our own, so that an error in it cannot reach the user."""
        if not self.active:
            return None
        try:
            with self.lock, compat.no_torch_function():
                return step(*args)
        except Exception:
            self.stop_after_own_error()
            return None

    def on_recorded_thread(self) -> bool:
        return threading.get_ident() == self.log.thread

    def locate(self, frame: FrameType, operands: Sequence[compat.Node] = ()) -> Location:
        """Return where an event happens. On another thread, this also settles the ids of the graphs that it uses."""
        if threading.get_ident() != self.log.thread:
            return self._locate_on_other_thread(frame, list(operands))
        nodes = self.nodes
        has_unseen_nodes = compat.next_sequence_nr() > nodes.base_number + len(nodes.sites)
        if not has_unseen_nodes or not self.assign_unseen_nodes(frame):
            return self.loops.visit(frame)
        # If an iteration begins with this call, it began before the custom function's node was made.
        self.loops.begins_at = node_id(self.nodes.end() - 1) - 1
        try:
            return self.loops.visit(frame)
        finally:
            self.loops.begins_at = 0

    def _locate_on_other_thread(self, frame: FrameType, operands: list[compat.Node]) -> Location:
        """Locate an event that takes no part in the loops, whose iterations only the recorded thread counts."""
        location = self.stacks.locate(frame, mark=False)
        self.loops.site(location)
        is_watched_thread = self.stacks.this_thread.started_at is not None
        if not is_watched_thread and not compat.inside_backward():
            return location
        unseen_site = self.enclosing_sites[-1] if self.enclosing_sites else NONE
        has_new_node = self.other_threads.before_call(operands, unseen_site)
        applied_at = location.caller_of(*compat.CUSTOM_FUNCTION)
        if has_new_node and applied_at is not None:
            self.silent.unchecked_saves = True
            self.other_threads.adopt_custom_function(frame, self.loops.site(applied_at))
        return location

    def assign_unseen_nodes(self, frame: FrameType | None = None, site: int = NONE) -> bool:
        """Give sites to the nodes that were made without a call that we saw.

        Return whether a custom function made the last of them.
        """
        end = compat.next_sequence_nr()
        if end <= self.nodes.next_number() or not self.on_recorded_thread():
            return False
        if self.enclosing_sites:
            site = self.enclosing_sites[-1]
        # `Function.apply` makes its node and then runs `forward`, whose first call to torch is what gives it away.
        applied_at = None
        if frame is not None:
            applied_at = self.stacks.locate(frame, mark=False).caller_of(*compat.CUSTOM_FUNCTION)
        if applied_at is None:
            self.nodes.assign_site(end, site)
            return False
        self.silent.unchecked_saves = True
        self.nodes.assign_site(end - 1, site)
        self.nodes.assign_site(end, self.loops.site(applied_at))
        return True

    def scopes(
        self,
        location: Location | None = None,
        frame: FrameType | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> Scopes:
        """Return the user's variables: the global ones, and those of the frames at a location."""
        return Scopes([*self.namespaces, variables or {}], location, frame)

    def name_weights(self, scopes: Scopes) -> None:
        """Name the optimizers and the weights, including those weights that only an optimizer has shown us."""
        self.optimizers.name(scopes)
        self.weights.name(scopes)

    def _on_iteration(self, loop: LiveLoop, location: Location, frame: FrameType, time: int) -> None:
        """Take the measurements that are due as an iteration begins."""
        if self.measurements.expressions:
            with compat.no_torch_function():
                self.measurements.sample(location, frame, time - 1)  # this is how the last iteration ended
        if self.on_phase:
            self.on_phase(Phase.ITERATION, loop.id)
        if loop.iteration not in _SNAPSHOT_ITERATIONS:
            return
        if (loop.id, loop.iteration) in self._snapshots_taken or not self.has_room_for_snapshot():
            return
        self._snapshots_taken.add((loop.id, loop.iteration))
        new_nodes = nodes_before(time) - nodes_before(self.last_backward)
        if new_nodes < _MAX_SNAPSHOT_NODES:
            with compat.no_torch_function():
                self.snapshot_live_graphs(location, frame)

    def has_room_for_snapshot(self) -> bool:
        """Return whether the live graphs may be logged again in mid-run. Such records are never thinned."""
        return len(self.log.notes.snapshots) < _MAX_SNAPSHOTS

    def snapshot_live_graphs(
        self, location: Location | None, frame: FrameType | None, scopes: Scopes | None = None
    ) -> None:
        """Log the graphs that are alive, and the names that hold them. At the end of a recording there is no location."""
        self.live_tensors.drop_dead()
        if scopes is None:
            if next(self.live_tensors.tensors(), None) is None:
                return
            scopes = self.scopes(location, frame)
        with_graph = [named for named in scopes.names.tensors if _has_graph(named.tensor)]
        del with_graph[_MAX_HOLDERS:]
        if location is None:  # results of custom functions and compiled code may be needed by the next recording
            self.live_tensors.recent += [weakref.ref(named.tensor) for named in with_graph]
        named_roots = [compat.node_of(named.tensor) for named in with_graph]
        roots = self.live_tensors.roots() + named_roots
        ids = self.nodes.walk(roots, revisit=False).ids
        root_ids = sorted({ids[root] for root in roots})
        holders = [(ids[root], named.holder) for root, named in zip(named_roots, with_graph, strict=True)]
        time = self.log.now()
        self.log.notes.snapshots.append(Snapshot(time, tuple(root_ids), tuple(holders)))
        if location is not None:
            self.log.needed_times.update(ids.values(), (time,))


def _has_graph(tensor: Tensor) -> bool:
    return tensor.requires_grad and compat.node_of(tensor) is not None
