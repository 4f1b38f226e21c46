"""Logs each run of the autograd engine, and has its graph checked before and after."""

from collections.abc import Sequence
from threading import get_ident
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from workbench.capture import autograd_errors, compat
from workbench.capture.checks.conflicts import BackwardGraph, Conflicts, backward_graph
from workbench.capture.compat import Node
from workbench.capture.events.failures import log_failed_backward
from workbench.capture.events.gradients import GradientChecks
from workbench.capture.events.running_backward import RunningBackward
from workbench.capture.events.save_sampling import SaveSampling
from workbench.capture.live.nodes import Leaf, Walk
from workbench.capture.live.other_threads import nodes_of
from workbench.capture.live.saves import RunningGraph, is_freed, running_graphs, tensors_in
from workbench.capture.log import row_packer
from workbench.capture.state import State
from workbench.trace.tables import FIRST_TIME, NEVER, NONE

_backward_row = row_packer("backwards")


class Backwards:
    def __init__(self, state: State) -> None:
        self._state = state
        self._conflicts = Conflicts(state.log, state.nodes, state.weights, state.hidden, state.silent)
        self._running: list[RunningBackward] = []
        self._name_at = 0
        self._sites_with_inputs: set[int] = set()
        self._save_sampling = SaveSampling(state)
        self.gradients = GradientChecks(state)

    def restart(self) -> None:
        self._conflicts.restart()
        self._name_at = 0
        self._save_sampling.restart()
        self.gradients.restart()

    def begin(self, frame: FrameType, args: tuple[Any, ...]) -> RunningBackward:
        """Walk the graph that a backward is about to run. `args` are those of the engine."""
        state = self._state
        outputs, gradients, retain_graph, create_graph, inputs = args[:5]
        roots = [node for output in outputs if (node := node_of_root(output)) is not None]
        operands = roots + nodes_of(tensors_in(gradients)) if create_graph else roots
        location = state.locate(frame, operands)
        time = state.log.now()
        state.loops.log_counters(time, location, frame)
        with_saves = self._save_sampling.is_due(location.site, time) or retain_graph
        if inputs:
            graph = self._graph_towards(inputs, roots, time, with_saves)
        else:
            graph = backward_graph(time, state.nodes.walk(roots, revisit=True, with_saves=with_saves), None)
        outer = self._outer_backward() if compat.inside_backward() else None
        leaves = list(graph.walk.held_leaves)
        run = RunningBackward(
            location, roots, bool(retain_graph), bool(create_graph), graph, leaves, outer, outputs, inputs
        )
        if graph.walk.made_elsewhere and not retain_graph:  # afterwards there is no telling who freed these
            run.freed_before = _freed_elsewhere(graph.walk)
        self._update_weights(run, frame)
        if inputs and location.site not in self._sites_with_inputs:
            self._note_inputs(inputs, run)
        if state.measurements.expressions:
            state.measurements.sample(location, frame)
        if state.silent.copies.by_node:
            state.silent.compare_copies(graph.runs, location.site)
        if state.silent.watched and not state.silent.watched.keys().isdisjoint(graph.runs.values()):
            run.silent_conflicts = self._conflicts.before_run(graph, location.site, state.scopes(location, frame))
        self.gradients.before(run)
        self._running.append(run)
        if outer:
            run.thread = outer.thread
        running_graphs[id(run)] = RunningGraph(run.thread, graph.walk.ids)
        if not outer:
            state.stacks.backward_thread = get_ident()
            state.other_threads.backward_roots = operands
        state.enclosing_sites.append(location.site)
        return run

    def _outer_backward(self) -> RunningBackward | None:
        """Return the innermost backward that this thread has started. One of the engine's own threads has started none."""
        running = list(self._running)
        candidates = [run for run in running if run.thread == get_ident()] or running
        return candidates[-1] if candidates else None

    def _note_inputs(self, inputs: Sequence[Any], run: RunningBackward) -> None:
        notes = self._state.log.notes
        self._sites_with_inputs.add(run.location.site)
        trained = {
            id(leaf.tensor) for leaf in run.leaves if leaf.weight != NONE and notes.weights[leaf.weight].optimizer
        }
        if all(isinstance(value, Parameter) or id(value) in trained for value in inputs):
            notes.derivatives_by_parameters.append(run.location.site)

    def _update_weights(self, run: RunningBackward, frame: FrameType) -> None:
        """Name the new weights and modules, ever more rarely, and log the writes to weights that were not seen."""
        state = self._state
        count = state.log.notes.backward_count
        if (state.weights.unnamed or state.modules.unnamed) and count >= self._name_at:
            scopes = state.scopes(run.location, frame)
            state.name_weights(scopes)
            state.modules.name(scopes)
            self._name_at = 2 * count + 1
        versions = state.weights.versions
        for _, tensor, weight in run.leaves:
            if weight != NONE and tensor._version != versions[weight]:
                state.weights.check_version(weight, tensor._version, run.location.site)

    def _graph_towards(self, inputs: Sequence[Any], roots: list[Node], time: int, with_saves: bool) -> BackwardGraph:
        """Return what a backward runs that is asked for the gradients of these inputs only.

        Like the engine, the walk stops at nodes that are older than all of the inputs. Otherwise each step of an unrolled
        inner loop would go through all the steps before it.
        """
        nodes = self._state.nodes
        input_nodes = [node_of_root(value) for value in inputs]
        ids = {}
        if all(node is not None and type(node) is not compat.AccumulateGrad for node in input_nodes):
            ids = {node: nodes.identify(node) for node in input_nodes}
        walk = nodes.walk(roots, revisit=True, with_saves=with_saves, oldest=min(ids.values(), default=0))
        graph = backward_graph(time, walk, nodes_of_inputs(inputs, walk.held_leaves))
        walk.ids.update(ids)  # a view's node can be newer than its consumer, at which the walk has then stopped
        return graph

    def end(self, run: RunningBackward, frame: FrameType, result: object, error: BaseException | None) -> None:
        """Log a backward that has returned or raised."""
        state = self._state
        made_nodes_here = compat.next_sequence_nr() > run.next_number
        state.assign_unseen_nodes()
        if run.create_graph and error is None:
            self._adopt_derivatives(run, result, made_nodes_here)
        state.enclosing_sites.pop()
        if error is None:
            self._after_success(run, frame, result)
            nodes_that_ran = list(run.graph.runs.values())
        else:
            nodes_that_ran = self._after_failure(run, frame, error)
        if not run.retain_graph:
            state.nodes.mark_freed(nodes_that_ran, run.graph.time)
            state.silent.forget(nodes_that_ran)
            if state.hidden.by_node:
                state.hidden.forget(state.hidden.by_node.keys() & nodes_that_ran)
        if state.stacks.tracer and not state.silent.exposed:
            state.line_tracer.stop()
        if not run.outer:
            state.live_tensors.note_backward()
        self._log_row(run, failed=error is not None)
        state.last_backward = state.log.latest

    def _adopt_derivatives(self, run: RunningBackward, result: object, made_nodes_here: bool) -> None:
        """Give ids to the graphs of the gradients, unless the recorded thread has made them all, as it does on the CPU."""
        state = self._state
        gradients = (
            tensors_in(result) if result else tensors_in([compat.gradient_of(leaf.tensor) for leaf in run.leaves])
        )
        tensors = gradients + [leaf.tensor for leaf in run.leaves]
        if not (made_nodes_here and state.on_recorded_thread() and all(tensor.is_cpu for tensor in tensors)):
            state.other_threads.adopt_unseen(nodes_of(gradients), run.location.site)

    def release(self, run: RunningBackward) -> None:
        """Let go of a backward's graph, even if the recording has ended meanwhile."""
        self._running.remove(run)
        del running_graphs[id(run)]
        if not run.outer:
            self._state.stacks.backward_thread = None
            self._state.other_threads.backward_roots = []
            if run.nan_hooks:
                run.nan_hooks.detach()

    def _log_row(self, run: RunningBackward, failed: bool) -> None:
        log = self._state.log
        graph = run.graph
        seen_being_made = filter(FIRST_TIME.__le__, graph.runs.values())
        oldest = min(seen_being_made, default=NEVER)
        root = graph.walk.ids[run.roots[0]] if run.roots else 0
        number = log.notes.backward_count
        flags = (run.retain_graph, run.create_graph, failed)
        row = _backward_row(graph.time, number, run.location.site, root, oldest, len(graph.runs), *flags)
        log.rows["backwards"].frombytes(row)
        log.notes.backward_count += 1

    def _after_success(self, run: RunningBackward, frame: FrameType, result: object) -> None:
        if run.silent_conflicts:
            self._conflicts.keep(run.silent_conflicts, run.graph)
            changes = (change for conflict in run.silent_conflicts for change in conflict.changes)
            if any(change.since != NONE for change in changes):  # tracing lines may find the exact one next time
                self._state.line_tracer.renew_budget()
        if result:
            self._state.live_tensors.add(result)
        self.gradients.after(run, result)

    def _after_failure(self, run: RunningBackward, frame: FrameType, error: BaseException) -> list[int]:
        """Log the conflicts behind a failure, and return the nodes that had run by then."""
        state = self._state
        kind = autograd_errors.conflict_kind(error)
        if not kind:
            log_failed_backward(state, run, error, frame)
            return []
        return self._log_conflicts(run, frame, kind)

    @compat.isolated
    def _log_conflicts(self, run: RunningBackward, frame: FrameType, kind: str) -> list[int]:
        state = self._state
        scopes = state.scopes(run.location, frame)
        state.name_weights(scopes)
        state.modules.name(scopes)
        freed = _freed_elsewhere(run.graph.walk) if run.retain_graph else run.freed_before
        conflicts = self._conflicts.after_failure(run.graph, freed, scopes)
        # The engine runs the newest node first, so the newest conflict of the error's kind is the one that raised.
        conflicts.sort(key=lambda conflict: (conflict.kind != kind, -conflict.node))
        now = state.log.now()
        for conflict in conflicts:
            conflict.failed_at = now
        are_new = self._conflicts.keep(conflicts, run.graph)
        if are_new or state.has_room_for_snapshot():
            state.snapshot_live_graphs(run.location, frame, scopes)
        if are_new:
            state.weights.log_optimizers(scopes, run.graph.time)
        if not conflicts:
            return []
        failed_node = conflicts[0].node
        return [node for node in run.graph.runs.values() if node > failed_node]


def node_of_root(value: Any) -> Node | None:
    """Return the node of a tensor or of a `GradientEdge`."""
    return value.grad_fn if isinstance(value, Tensor) else value.node


def nodes_of_inputs(inputs: Sequence[Any], held_leaves: list[Leaf]) -> list[Node]:
    """Return the nodes at which the gradients of the inputs arrive."""
    accumulators = {id(leaf.tensor): leaf.accumulator for leaf in held_leaves}
    nodes = []
    for value in inputs:
        node = node_of_root(value)
        if node is not None:
            nodes.append(node)
        elif id(value) in accumulators:
            nodes.append(accumulators[id(value)])
    return nodes


def _freed_elsewhere(walk: Walk) -> set[int]:
    """Return the freed nodes among those whose past the log may not have."""
    return {walk.ids[node] for node in walk.made_elsewhere if is_freed(node)}
