"""What the recorder does around each run of the autograd engine."""

from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import Tensor

from workbench.capture import compat
from workbench.capture.compat import Node
from workbench.capture.conflicts import Conflicts, Reach, reach_of
from workbench.capture.nodes import Leaf
from workbench.capture.nonfinite import NodeWatch, non_finite
from workbench.capture.reference import as_array
from workbench.capture.saves import is_freed, tensors_in
from workbench.capture.stacks import Place
from workbench.capture.state import State
from workbench.trace.records import Conflict, NonFinite
from workbench.trace.tables import FIRST_TIME, NEVER, NONE, nodes_before

_FIRST_NODES, _READ_EVERY = 200, 32


@dataclass(slots=True)
class Run:
    """A backward that is under way."""

    place: Place
    roots: list[Node]
    retained: bool
    differentiable: bool
    reach: Reach
    outer: "Run | None"
    watch: NodeWatch | None
    silent: list[Conflict] = field(default_factory=list)
    freed_before: set[int] = field(default_factory=set)
    leaves: list[Leaf] = field(default_factory=list)


class Backwards:
    def __init__(self, state: State) -> None:
        self._state = state
        self._conflicts = Conflicts(state.log, state.nodes, state.weights, state.hidden, state.silent)
        self.current: Run | None = None
        self._name_at = 0
        self._known_before = 0
        self._already_bad: set[int] | None = None
        """The leaves whose gradients were not finite to begin with, which is no fault of this run."""
        self.gradients_at: int | None = None
        self.gradients: dict[str, Any] = {}

    def restart(self) -> None:
        self._conflicts.restart()
        self._name_at = 0
        self._known_before = len(self._state.log.notes.non_finite)
        self._already_bad = None

    def begin(self, frame: FrameType, args: tuple[Any, ...]) -> Run:
        state = self._state
        outputs, _, retained, differentiable, inputs = args[:5]
        roots = [node for output in outputs if (node := _node(output)) is not None]
        place = state.arrive(frame)
        time = state.log.now()
        state.loops.log_counters(time, place, frame)
        # Once a loop has settled, its graphs are freed as fast as they are made, and a sample of their saves will do.
        count = state.log.notes.backward_count
        is_early = count < 2 or nodes_before(time) - nodes_before(state.log.notes.start) < _FIRST_NODES
        walk = state.nodes.walk(roots, whole=True, with_saves=retained or is_early or not count % _READ_EVERY)
        inputs = list(inputs) or None
        reach = reach_of(time, walk, inputs and _nodes_of(inputs, walk.held_leaves))
        outer = self.current if self.current and compat.inside_backward() else None
        run = Run(
            place,
            roots,
            bool(retained),
            bool(differentiable),
            reach,
            outer,
            None,
            leaves=list(walk.held_leaves),
        )
        if not retained:  # afterwards there is no telling who freed these
            run.freed_before = {walk.ids[node] for node in walk.strangers if is_freed(node)}
        if state.weights.unnamed and count >= self._name_at:
            state.weights.name(state.scopes(place, frame))
            self._name_at = 2 * count + 1
        versions = state.weights.versions
        for leaf in walk.held_leaves:
            if leaf.weight != NONE and leaf.tensor._version != versions[leaf.weight]:
                state.weights.check_version(leaf.weight, leaf.tensor._version, place.site)
        if state.probes.expressions:
            state.probes.sample(place, frame)
        if self._already_bad is None and self._checks_values():
            bad = non_finite([leaf.tensor.grad for leaf in run.leaves])
            self._already_bad = {id(run.leaves[position].tensor) for position in bad}
        if state.silent.watched:
            run.silent = self._conflicts.before_run(reach, place.site, state.scopes(place, frame))
        if state.watch_nodes and self._checks_values():
            run.watch = (outer and outer.watch) or NodeWatch()
            run.watch.attach(reach.runs)
        self.current = run
        state.opaque_sites.append(place.site)
        return run

    def end(self, run: Run, frame: FrameType, result: object, error: BaseException | None) -> None:
        state, reach = self._state, run.reach
        self.current = run.outer
        state.account_for_nodes()
        state.opaque_sites.pop()
        ran = list(reach.runs.values())
        if error is None:
            self._conflicts.keep(run.silent, reach)
            if any(change.since >= 0 for conflict in run.silent for change in conflict.changes):
                state.lines.renew()
            if result:
                state.frontier.add(result)
            self._check_gradients(run, result)
            if state.log.notes.backward_count == self.gradients_at:
                self._copy_gradients(run, result, frame)
        else:
            ran = self._explain(run, frame, error)
        if not run.retained:
            state.nodes.mark_freed(ran, reach.time)
            state.silent.forget(ran)
            if state.hidden.by_node:
                state.hidden.forget(state.hidden.by_node.keys() & ran)
        if state.stacks.tracer and not state.silent.exposed:
            state.lines.stop()
        if not run.outer:
            state.frontier.promote()
        notes = state.log.notes
        oldest = min(filter(FIRST_TIME.__le__, reach.runs.values()), default=NEVER)
        root = reach.walk.ids[run.roots[0]] if run.roots else 0
        flags = (run.retained, run.differentiable, error is not None)
        state.log.rows["backwards"].extend(
            (reach.time, notes.backward_count, run.place.site, root, oldest, len(reach.runs), *flags)
        )
        notes.backward_count += 1
        state.nodes_at_backward = state.log.now()

    def _explain(self, run: Run, frame: FrameType, error: BaseException) -> list[int]:
        """Log the conflicts behind a failure, and return the nodes that had run by then."""
        message = str(error) if isinstance(error, RuntimeError) else ""
        kind = "stale" if compat.STALE_ERROR in message else "freed" if compat.FREED_ERROR in message else ""
        if not kind:
            return []
        with compat.aside():
            scopes = self._state.scopes(run.place, frame)
            self._state.weights.name(scopes)
            freed = run.freed_before
            if run.retained:
                freed = {run.reach.walk.ids[node] for node in run.reach.walk.strangers if is_freed(node)}
            conflicts = self._conflicts.after_failure(run.reach, freed, scopes)
            # The engine runs the newest node first, so the newest conflict of the error's kind is the one that raised.
            conflicts.sort(key=lambda conflict: (conflict.kind != kind, -conflict.node))
            now = self._state.log.now()
            for conflict in conflicts:
                conflict.failed_at = now
            self._conflicts.keep(conflicts, run.reach)
            self._state.census(run.place, frame, scopes)
        return [node for node in run.reach.runs.values() if conflicts and node > conflicts[0].node]

    def _copy_gradients(self, run: Run, result: object, frame: FrameType) -> None:
        state = self._state
        state.weights.name(state.scopes(run.place, frame))
        found = {f"result {position}": gradient for position, gradient in enumerate(tensors_in(result))}
        for leaf in () if found else run.leaves:
            if leaf.weight != NONE and leaf.tensor.grad is not None:
                found[state.log.notes.weights[leaf.weight].name] = leaf.tensor.grad
        with compat.aside():
            self.gradients = {name: as_array(gradient) for name, gradient in found.items() if name}

    def _checks_values(self) -> bool:
        return not (self._state.loss_is_scaled or compat.in_func_transform())

    def _check_gradients(self, run: Run, result: object) -> None:
        state, ids = self._state, run.reach.walk.ids
        records = state.log.notes.weights
        targets = run.reach.targets
        leaves = run.leaves if targets is None else [leaf for leaf in run.leaves if leaf.accumulator in targets]
        for leaf in leaves:
            if leaf.weight != NONE:
                records[leaf.weight].has_gradient = True
        if run.outer:  # a reentrant checkpoint: its leaves are judged once the whole backward is over
            run.outer.leaves += [leaf for leaf in leaves if leaf.tensor.grad is not None]
            return
        known = state.log.notes.non_finite
        own = known[self._known_before :]
        if len(own) == 2 or (own and own[0].node is not None) or not self._checks_values():
            return
        returned = tensors_in(result) if result else []
        bad = non_finite(returned or [leaf.tensor.grad for leaf in leaves])
        if self._already_bad and not returned:
            self._already_bad &= {id(leaves[position].tensor) for position in bad}
            bad = [position for position in bad if id(leaves[position].tensor) not in self._already_bad]
        if bad:
            leaves = leaves if returned else [leaves[position] for position in bad]
            weights = tuple(leaf.weight for leaf in leaves if leaf.weight != NONE)
            time = run.reach.time
            known.append(
                run.watch.blame([leaf.accumulator for leaf in leaves], time, weights)
                if run.watch
                else NonFinite(time, weights)
            )
            state.log.pinned.update(ids.values(), (time,))
            state.watch_nodes = run.watch is None


def _node(value: Any) -> Node | None:
    return value.grad_fn if isinstance(value, Tensor) else value.node


def _nodes_of(inputs: list[Any], held_leaves: list[Leaf]) -> list[Node]:
    accumulators = {id(leaf.tensor): leaf.accumulator for leaf in held_leaves}
    return [node for value in inputs if (node := _node(value) or accumulators.get(id(value))) is not None]
