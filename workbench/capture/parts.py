"""The parts that all of a recorder shares. What only one check needs to know belongs to that check's probe."""

import threading
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from workbench.capture import compat
from workbench.capture.live.hidden_saves import HiddenSaves
from workbench.capture.live.modules import Modules
from workbench.capture.live.nodes import Nodes
from workbench.capture.live.optimizers import KnownOptimizers
from workbench.capture.live.other_threads import OtherThreads
from workbench.capture.live.silent import SilentWrites
from workbench.capture.live.tensors import LiveTensors
from workbench.capture.live.weights import Weights
from workbench.capture.log import Log
from workbench.capture.program.loops import Loops
from workbench.capture.program.scopes import Scopes
from workbench.capture.program.sources import CellFinder
from workbench.capture.program.stacks import Location, Stacks
from workbench.capture.schedule import Schedule
from workbench.trace.records import Gap, Snapshot
from workbench.trace.tables import NONE, node_id

_MAX_SNAPSHOTS = 60
_MAX_HOLDERS = 1_000


class Guard:
    """Keeps the errors of one recording away from the user's code, and its threads away from each other."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self.active = False
        self.lock = threading.RLock()
        """Is held while logging, and never while the user's call runs."""
        self.watched_threads: set[object] = set()
        """Has an entry for each watched thread or task, from before it starts until it has ended."""

    def stop_after_own_error(self) -> None:
        """End the recording and log the error that is being handled. The user's code goes on."""
        self.active = False
        self._log.gap(Gap("fault", traceback.format_exc()))

    def run(self, step: Callable[..., Any], *args: Any) -> Any:
        """Run a step of our own, so that an error in it cannot reach the user."""
        if not self.active:
            return None
        try:
            with self.lock, compat.no_torch_function():
                return step(*args)
        except Exception:
            self.stop_after_own_error()
            return None


class Graphs:
    """Knows the program's nodes, tensors and weights. This lasts from one recording to the next, as they do."""

    def __init__(self, log: Log, stacks: Stacks) -> None:
        self._log = log
        self.weights = Weights(log)
        self.optimizers = KnownOptimizers(log, self.weights)
        self.modules = Modules(log, self.weights)
        self.nodes = Nodes(log, self.weights)
        self.live_tensors = LiveTensors(self.nodes)
        self.other_threads = OtherThreads(self.nodes, self.live_tensors)
        self.hidden = HiddenSaves(log, self.weights)
        self.silent = SilentWrites(log, stacks, self.nodes, self.live_tensors, self.hidden)
        log.nodes_logged = self.nodes.end
        stacks.on_module_call = self.modules.log_call

    def name(self, scopes: Scopes) -> None:
        """Name the optimizers, the modules and the weights, including those that only an optimizer has shown us."""
        self.optimizers.name(scopes)
        self.weights.name(scopes)
        self.modules.name(scopes)

    def has_room_for_snapshot(self, is_for_new_fault: bool = False) -> bool:
        """Return whether the live graphs may be logged again in mid-run. Such records are never thinned."""
        return len(self._log.notes.snapshots) < _MAX_SNAPSHOTS * (2 if is_for_new_fault else 1)

    def snapshot(self, scopes: Scopes, is_last: bool = False) -> None:
        """Log the graphs that are alive, and the names that hold them."""
        self.live_tensors.drop_dead()
        with_graph = [
            each for each in scopes.names.tensors if each.tensor.requires_grad and compat.node_of(each.tensor)
        ]
        del with_graph[_MAX_HOLDERS:]
        if is_last:  # results of custom functions and compiled code may be needed by the next recording
            self.live_tensors.recent += [weakref.ref(named.tensor) for named in with_graph]
        named_roots = [compat.node_of(named.tensor) for named in with_graph]
        roots = self.live_tensors.roots() + named_roots
        ids = self.nodes.walk(roots, revisit=False).ids
        root_ids = sorted({ids[root] for root in roots})
        holders = [(ids[root], named.holder) for root, named in zip(named_roots, with_graph, strict=True)]
        time = self._log.now()
        self._log.notes.snapshots.append(Snapshot(time, tuple(root_ids), tuple(holders)))
        if not is_last:
            self._log.needed_times.update(ids.values(), (time,))


class ProgramPosition:
    """Knows where the program stands: at which line, in which iteration, and with which variables."""

    def __init__(self, log: Log, stacks: Stacks, graphs: Graphs) -> None:
        self._log = log
        self._graphs = graphs
        self.stacks = stacks
        self.loops = Loops(log, stacks)
        self.namespace: Mapping[str, Any] = {}
        self.enclosing_sites: list[int] = []
        """The backwards and compiled calls under way, which own the nodes that were made without a call that we saw."""

    def locate(self, frame: FrameType, operands: Sequence[compat.Node] = ()) -> Location:
        """Return where an event happens. On another thread, this also settles the ids of the graphs that it uses."""
        if not self._log.on_recorded_thread():
            return self._locate_on_other_thread(frame, list(operands))
        if not self.assign_unseen_nodes(frame):
            return self.loops.visit(frame)
        # If an iteration begins with this call, it began before the custom function's node was made.
        self.loops.begins_at = node_id(self._graphs.nodes.end() - 1) - 1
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
            if operands:
                self._log.gap(Gap("thread"))
            return location
        unseen_site = self.enclosing_sites[-1] if self.enclosing_sites else NONE
        has_new_node = self._graphs.other_threads.before_call(operands, unseen_site)
        applied_at = location.caller_of(*compat.CUSTOM_FUNCTION)
        if has_new_node and applied_at is not None:
            self._graphs.silent.unchecked_saves = True
            self._graphs.other_threads.adopt_custom_function(frame, self.loops.site(applied_at))
        return location

    def assign_unseen_nodes(self, frame: FrameType | None = None, site: int = NONE) -> bool:
        """Give sites to the nodes that were made without a call that we saw.

        Return whether a custom function made the last of them.
        """
        nodes = self._graphs.nodes
        end = compat.next_sequence_nr()
        if end <= nodes.next_number() or not self._log.on_recorded_thread():
            return False
        if self.enclosing_sites:
            site = self.enclosing_sites[-1]
        # `Function.apply` makes its node and then runs `forward`, whose first call to torch is what gives it away.
        applied_at = None
        if frame is not None and not compat.forward_ad_is_on():  # `apply` switches that off, and hardly anyone else
            applied_at = self.stacks.locate(frame, mark=False).caller_of(*compat.CUSTOM_FUNCTION)
        if applied_at is None:
            nodes.assign_site(end, site)
            return False
        self._graphs.silent.unchecked_saves = True
        nodes.assign_site(end - 1, site)
        nodes.assign_site(end, self.loops.site(applied_at))
        return True

    def scopes(self, location: Location, frame: FrameType) -> Scopes:
        """Return the user's variables: the global ones, and those of the frames at a location."""
        return Scopes([self.namespace], location, frame)


class Parts(NamedTuple):
    log: Log
    graphs: Graphs
    position: ProgramPosition
    guard: Guard
    schedule: Schedule

    @classmethod
    def new(cls) -> "Parts":
        log = Log()
        stacks = Stacks(log)
        graphs = Graphs(log, stacks)
        return cls(log, graphs, ProgramPosition(log, stacks, graphs), Guard(log), Schedule(log))

    def begin_recording(
        self, outside: CodeType | None, namespace: Mapping[str, Any], find_cell: CellFinder | None
    ) -> "Parts":
        """Return the parts for another recording. `outside` is the code that calls the recorded code: stacks end there."""
        self.log.begin_recording()
        self.position.namespace = namespace
        self.position.stacks.restart(outside, find_cell)
        self.position.loops.restart()
        self.graphs.optimizers.restart()
        self.graphs.modules.restart()
        return self._replace(guard=Guard(self.log), schedule=Schedule(self.log))


class RecorderPart:
    """Is the base of all that works with the shared parts. Each is made anew for every recording."""

    def __init__(self, parts: Parts) -> None:
        self._log, self._graphs, self._position, self._guard, self._schedule = parts
