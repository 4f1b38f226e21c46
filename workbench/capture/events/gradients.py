"""Looks at the gradients that a backward leaves: which weights got one, and whether they are finite."""

from types import FrameType
from typing import Any

from torch import Tensor

from workbench.capture import compat
from workbench.capture.checks.nonfinite import NodeWatch, non_finite
from workbench.capture.events.running import Running
from workbench.capture.live.nodes import Leaf
from workbench.capture.live.saves import tensors_in
from workbench.capture.state import State
from workbench.trace.records import NonFinite
from workbench.trace.tables import NONE


class Gradients:
    def __init__(self, state: State) -> None:
        self._state = state
        self._known_before = 0
        self._already_bad: set[int] | None = None
        """The leaves whose gradients were not finite to begin with, which is no fault of this run."""
        self.copy_at: int | None = None
        """The number of the backward whose gradients a trial wants in `copies`."""
        self.copies: dict[str, Any] = {}

    def restart(self) -> None:
        self._known_before = len(self._state.log.notes.non_finite)
        self._already_bad = None

    def before(self, run: Running) -> None:
        if self._already_bad is None and self._checks_values():
            bad = non_finite([leaf.tensor.grad for leaf in run.leaves])
            self._already_bad = {id(run.leaves[position].tensor) for position in bad}
        if self._state.watch_nodes and self._checks_values():
            run.watch = (run.outer and run.outer.watch) or NodeWatch()
            run.watch.attach(run.reach.runs)

    def after(self, run: Running, result: object, frame: FrameType) -> None:
        """`result` is what `autograd.grad` returns. A plain backward leaves its gradients on the leaves."""
        notes, targets = self._state.log.notes, run.reach.targets
        returned = tensors_in(result) if result else []
        leaves = run.leaves if targets is None else [leaf for leaf in run.leaves if leaf.accumulator in targets]
        for leaf in leaves:
            if leaf.weight != NONE:
                notes.weights[leaf.weight].has_gradient = True
        if run.outer:  # a reentrant checkpoint: its leaves are judged once the whole backward is over
            run.outer.leaves += [leaf for leaf in leaves if leaf.tensor.grad is not None]
        elif self._checks_values() and not self._has_told_all():
            self._check(run, leaves, returned)
        if notes.backward_count == self.copy_at:
            self._copy(run, returned, frame)

    def _checks_values(self) -> bool:
        return not (self._state.loss_is_scaled or compat.in_func_transform())

    def _has_told_all(self) -> bool:
        """The first bad backward is logged, and one more if that is what it takes to see the formula."""
        own = self._state.log.notes.non_finite[self._known_before :]
        return len(own) == 2 or bool(own and own[0].node is not None)

    def _check(self, run: Running, leaves: list[Leaf], returned: list[Tensor]) -> None:
        state, time = self._state, run.reach.time
        bad = non_finite(returned or [leaf.tensor.grad for leaf in leaves])
        if self._already_bad and not returned:
            self._already_bad &= {id(leaves[position].tensor) for position in bad}
            bad = [position for position in bad if id(leaves[position].tensor) not in self._already_bad]
        if not bad:
            return
        leaves = leaves if returned else [leaves[position] for position in bad]
        weights = tuple(leaf.weight for leaf in leaves if leaf.weight != NONE)
        if run.watch:
            state.log.notes.non_finite.append(run.watch.blame([leaf.accumulator for leaf in leaves], time, weights))
        else:
            state.log.notes.non_finite.append(NonFinite(time, weights))
        state.log.pinned.update(run.reach.walk.ids.values(), (time,))
        state.watch_nodes = run.watch is None

    def _copy(self, run: Running, returned: list[Tensor], frame: FrameType) -> None:
        state = self._state
        state.weights.name(state.scopes(run.place, frame))
        found = {f"result {position}": gradient for position, gradient in enumerate(returned)}
        for leaf in () if returned else run.leaves:
            if leaf.weight != NONE and leaf.tensor.grad is not None:
                found[state.log.notes.weights[leaf.weight].name] = leaf.tensor.grad
        with compat.aside():
            self.copies = {name: _as_array(gradient) for name, gradient in found.items() if name}


def _as_array(tensor: Tensor) -> Any:
    tensor = tensor.detach().to_dense().cpu()
    return (tensor.resolve_conj() if tensor.is_complex() else tensor.double()).numpy().copy()
