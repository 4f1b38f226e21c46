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
        self._has_told = self._has_told_all = False
        self._already_bad: set[int] | None = None
        """The leaves whose gradients were not finite to begin with, which is no fault of this run."""
        self.copy_at: int | None = None
        """The number of the backward whose gradients a trial wants in `copies`."""
        self.copies: dict[str, Any] = {}

    def restart(self) -> None:
        self._has_told = self._has_told_all = False
        self._already_bad = None

    def before(self, run: Running) -> None:
        if self._already_bad is None and self._checks_values():
            bad = non_finite([tensor.grad for _, tensor, _ in run.leaves])
            self._already_bad = {id(run.leaves[position][1]) for position in bad}
        if self._state.watch_nodes and self._checks_values():
            run.watch = (run.outer and run.outer.watch) or NodeWatch()
            run.watch.attach(run.reach.runs)

    def after(self, run: Running, result: object, frame: FrameType) -> None:
        """`result` is what `autograd.grad` returns. A plain backward leaves its gradients on the leaves."""
        notes, targets = self._state.log.notes, run.reach.targets
        returned = tensors_in(result) if result else []
        leaves = run.leaves if targets is None else [leaf for leaf in run.leaves if leaf[0] in targets]
        for _, _, weight in leaves:
            if weight != NONE:
                notes.weights[weight].has_gradient = True
        if run.outer:  # a reentrant checkpoint: its leaves are judged once the whole backward is over
            run.outer.leaves += [leaf for leaf in leaves if leaf[1].grad is not None]
        elif not self._has_told_all and self._checks_values():
            bad = non_finite(returned or [tensor.grad for _, tensor, _ in leaves])
            if not returned:
                leaves = self._newly_bad([leaves[position] for position in bad]) if bad or self._already_bad else []
            if bad and (returned or leaves):
                self._log_non_finite(run, leaves)
        if notes.backward_count == self.copy_at:
            self._copy(run, returned, frame)

    def _checks_values(self) -> bool:
        return not (self._state.loss_is_scaled or compat.in_func_transform())

    def _newly_bad(self, bad: list[Leaf]) -> list[Leaf]:
        self._already_bad = (self._already_bad or set()) & {id(tensor) for _, tensor, _ in bad}
        return [leaf for leaf in bad if id(leaf[1]) not in self._already_bad]

    def _log_non_finite(self, run: Running, leaves: list[Leaf]) -> None:
        """The first bad backward is logged, and one more if that is what it takes to see the formula."""
        state, time = self._state, run.reach.time
        weights = tuple(weight for _, _, weight in leaves if weight != NONE)
        accumulators = [accumulator for accumulator, _, _ in leaves]
        record = run.watch.blame(accumulators, time, weights) if run.watch else NonFinite(time, weights)
        state.log.notes.non_finite.append(record)
        state.log.pinned.update(run.reach.walk.ids.values(), (time,))
        state.watch_nodes = run.watch is None
        self._has_told_all = self._has_told or record.node is not None
        self._has_told = True

    def _copy(self, run: Running, returned: list[Tensor], frame: FrameType) -> None:
        state = self._state
        state.weights.name(state.scopes(run.place, frame))
        found = {f"result {position}": gradient for position, gradient in enumerate(returned)}
        for _, tensor, weight in () if returned else run.leaves:
            if weight != NONE and tensor.grad is not None:
                found[state.log.notes.weights[weight].name] = tensor.grad
        with compat.aside():
            self.copies = {name: _as_array(gradient) for name, gradient in found.items() if name}


def _as_array(tensor: Tensor) -> Any:
    tensor = tensor.detach().to_dense().cpu()
    return (tensor.resolve_conj() if tensor.is_complex() else tensor.double()).numpy().copy()
