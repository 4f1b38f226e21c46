"""Logs each run of the autograd engine with its graph, and tells the probes of it."""

from threading import get_ident
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from workbench.capture import compat
from workbench.capture.live.backward_graph import nodes_of_outputs, walk_backward
from workbench.capture.live.memory import number_on_cpu
from workbench.capture.live.nodes import SAVES_PER_WALK
from workbench.capture.live.other_threads import nodes_of
from workbench.capture.live.saves import RunningGraph, running_graphs, tensors_in
from workbench.capture.log import row_packer
from workbench.capture.parts import Parts, RecorderPart
from workbench.capture.probe import Glance, Probe, Probes, RunningBackward
from workbench.capture.program.stacks import Location
from workbench.capture.sentinel.glances import Glances
from workbench.capture.sentinel.rounds import Rounds
from workbench.trace.tables import FIRST_TIME, NEVER

_backward_row = row_packer("backwards")


class _Glanced(NamedTuple):
    glance: Glance
    location: Location
    frame: FrameType
    args: tuple[Any, ...]
    calls: int
    """How many calls had been watched as it began. A hook adds to them."""


class _Marks(NamedTuple):
    """The lengths of two tables, and the number of watched calls, as a backward began."""

    edges: int
    module_calls: int
    calls: int


class Backwards(RecorderPart):
    def __init__(self, parts: Parts, probes: Probes, rounds: Rounds) -> None:
        super().__init__(parts)
        self._probes = probes
        self._rounds = rounds
        self._running: list[RunningBackward] = []
        self._glances = Glances(parts, probes)
        self._marks: _Marks | None = None
        """Is set if the running backward may serve for glances."""

    def begin(self, frame: FrameType, args: tuple[Any, ...]) -> RunningBackward | _Glanced:
        """Look at the graph that a backward is about to run. `args` are those of the engine."""
        outputs = args[0]
        if self._schedule.is_resting and _is_plain(args) and self._ends_a_round():
            location = self._position.locate(frame)
            if glance := self._glances.begin(outputs[0], location, self._rounds.path, self._rounds.first):
                return _Glanced(glance, location, frame, args, self._schedule.calls)
        else:
            location = self._position.locate(frame, _operands(args))
        return self._walk(location, frame, args, self._log.now())

    def end(self, run: RunningBackward | _Glanced, result: object, error: BaseException | None) -> None:
        """Log a backward that has returned or raised."""
        if isinstance(run, _Glanced):
            self._end_glance(run, error)
        else:
            self._end_walked(run, result, error)

    def _end_glance(self, glanced: _Glanced, error: BaseException | None) -> None:
        """Log a backward that was only glanced at, or else take the full look after all."""
        glance, location, frame, args, calls = glanced
        schedule = self._schedule
        if error is None and schedule.calls == calls and self._probes.all_agree(Probe.after_glance, glance):
            self._glances.log(glance, self._rounds.first)
            self._graphs.silent.forget(glance.nodes)
            reached = len(glance.nodes) + len(glance.leaves)
            self._log_row(glance.time, location.site, glance.nodes[0], min(glance.nodes), reached, False, False, False)
            self._rounds.begin_next()
            return
        run = self._walk(location, frame, args, glance.time)
        try:
            self._end_walked(run, None, error)
        finally:
            self.release(run)

    def _walk(self, location: Location, frame: FrameType, args: tuple[Any, ...], time: int) -> RunningBackward:
        outputs, _, retain_graph, create_graph, inputs = args[:5]
        roots = nodes_of_outputs(outputs)
        self._position.loops.note_training(location)
        self._graphs.live_tensors.catch_up(False)
        is_repeatable = _is_plain(args) and self._graphs.nodes.is_untouched_from(self._rounds.first)
        marks = _Marks(len(self._log.rows["edges"]), len(self._log.rows["module_calls"]), self._schedule.calls)
        # Only the explorer needs the saved tensors of a healthy graph.
        with_saves = retain_graph or self._schedule.can_afford_more()
        graph = walk_backward(self._graphs.nodes, time, roots, inputs, with_saves)
        if with_saves:
            self._schedule.calls += min(len(graph.runs), SAVES_PER_WALK)  # reading one costs about as much as a call
        leaves = [leaf for leaf in graph.walk.held_leaves if graph.targets is None or leaf.accumulator in graph.targets]
        outer = self._outer_backward() if compat.inside_backward() else None
        flags = (bool(retain_graph), bool(create_graph))
        loss = number_on_cpu(outputs[0]) if len(outputs) == 1 and not inputs else None
        run = RunningBackward(location, frame, roots, *flags, graph, leaves, outer, outputs, inputs, loss)
        if self._ends_a_round():
            self._rounds.look_at(graph, location.site)
            self._marks = marks if is_repeatable and self._schedule.is_resting else None
        if outer:
            run.thread = outer.thread
        else:
            self._position.stacks.backward_thread = get_ident()
            self._graphs.other_threads.backward_roots = _operands(args)
        self._running.append(run)
        running_graphs[id(run)] = RunningGraph(run.thread, graph.walk.ids)
        self._position.enclosing_sites.append(location.site)
        return run

    def _outer_backward(self) -> RunningBackward | None:
        """Return the innermost backward that this thread has started. One of the engine's own threads has started none."""
        running = list(self._running)
        candidates = [run for run in running if run.thread == get_ident()] or running
        return candidates[-1] if candidates else None

    def _ends_a_round(self) -> bool:
        return not compat.inside_backward() and self._log.on_recorded_thread()

    def _end_walked(self, run: RunningBackward, result: object, error: BaseException | None) -> None:
        graphs = self._graphs
        made_nodes_here = compat.next_sequence_nr() > run.next_number
        returned = tensors_in(result)
        self._position.assign_unseen_nodes()
        if run.create_graph and error is None:
            self._adopt_derivatives(run, returned, made_nodes_here)
        self._position.enclosing_sites.pop()
        if error is None:
            graphs.live_tensors.add(returned)
        else:
            self._probes.tell(Probe.after_failure, run, error)
        if not run.retain_graph:
            self._note_freed(run, has_failed=error is not None)
        if run.outer:
            run.outer.leaves += [leaf for leaf in run.leaves if compat.gradient_of(leaf.tensor) is not None]
        else:
            graphs.live_tensors.note_backward()
        ids = run.graph.runs.values()
        root = run.graph.walk.ids[run.roots[0]] if run.roots else 0
        oldest = min(filter(FIRST_TIME.__le__, ids), default=NEVER)  # of those that were seen being made
        flags = (run.retain_graph, run.create_graph, error is not None)
        self._log_row(run.graph.time, run.location.site, root, oldest, len(ids), *flags)
        if error is None:
            self._probes.tell(Probe.after_backward, run, returned)
        if self._ends_a_round():
            marks = self._marks
            if marks and error is None and run.roots and marks.calls == self._schedule.calls:  # it ran no hooks
                self._glances.remember(run, self._rounds.path, self._rounds.first, marks.edges, marks.module_calls)
            self._rounds.begin_next()

    def _adopt_derivatives(self, run: RunningBackward, returned: list[Any], made_nodes_here: bool) -> None:
        """Give ids to the graphs of the gradients, unless the recorded thread has made them all, as it does on the CPU."""
        leaves = [leaf.tensor for leaf in run.graph.walk.held_leaves + run.leaves]
        gradients = returned or tensors_in([compat.gradient_of(leaf) for leaf in leaves])
        is_on_cpu = all(tensor.is_cpu for tensor in gradients + leaves)
        if not (made_nodes_here and self._log.on_recorded_thread() and is_on_cpu):
            self._graphs.other_threads.adopt_unseen(nodes_of(gradients), run.location.site)

    def _note_freed(self, run: RunningBackward, has_failed: bool) -> None:
        """Note the nodes that have run. The engine runs the newest first, so after a failure those are the newer ones."""
        graphs = self._graphs
        nodes = list(run.graph.runs.values())
        if has_failed:
            nodes = [node for node in nodes if run.failed_at is not None and node > run.failed_at]
        graphs.nodes.mark_freed(nodes, run.graph.time)
        graphs.silent.forget(nodes)
        if graphs.hidden.by_node:
            graphs.hidden.forget(graphs.hidden.by_node.keys() & nodes)

    def _log_row(self, time: int, *columns: int) -> None:
        self._log.rows["backwards"].frombytes(_backward_row(time, self._log.notes.backward_count, *columns))
        self._log.notes.backward_count += 1

    def release(self, run: RunningBackward) -> None:
        """Let go of a backward's graph, even if the recording has ended meanwhile."""
        self._running.remove(run)
        del running_graphs[id(run)]
        if not run.outer:
            self._position.stacks.backward_thread = None
            self._graphs.other_threads.backward_roots = []
        while run.clean_ups:
            run.clean_ups.pop()()


def _operands(args: tuple[Any, ...]) -> list[compat.Node]:
    """Return the nodes that a backward starts from. With `create_graph`, those of the given gradients count too."""
    outputs, gradients, _, create_graph = args[:4]
    roots = nodes_of_outputs(outputs)
    return roots + nodes_of(tensors_in(gradients)) if create_graph else roots


def _is_plain(args: tuple[Any, ...]) -> bool:
    """Return whether the engine's arguments are those of `loss.backward()`."""
    outputs, _, retain_graph, create_graph, inputs = args[:5]
    return not (retain_graph or create_graph or inputs) and len(outputs) == 1 and type(outputs[0]) is Tensor
