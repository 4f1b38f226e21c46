"""Looks at the gradients that a backward leaves: which weights got one, and whether they are finite."""

from array import array
from collections import deque
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import Tensor

from workbench.capture import compat
from workbench.capture.checks.finite_check import FiniteCheck
from workbench.capture.checks.nonfinite import NanHooks, all_known_finite, non_finite
from workbench.capture.events.running_backward import RunningBackward
from workbench.capture.live.nodes import Leaf
from workbench.capture.live.saves import tensors_in
from workbench.capture.state import State
from workbench.trace.records import Gap, Moment, NonFinite
from workbench.trace.tables import NONE

_MAX_UNREAD_CHECKS = 256
"""Far more backwards than a GPU can have in its queue."""
_HOPELESS_SCALE = 2**-8
"""Gradients that are not finite even at so small a loss scale are no overflow."""


class _Check(NamedTuple):
    """The question whether one backward's gradients are finite. It holds no graph, so it can wait for its answer."""

    answer: FiniteCheck
    time: int
    nodes: Collection[int]
    leaf_ids: list[int]
    weights: list[int]
    of_leaves: bool
    """False if the gradients are those that `autograd.grad` returned."""


class GradientChecks:
    def __init__(self, state: State) -> None:
        self._state = state
        self._has_logged_nan = False
        self._is_done_with_nan = False
        self._unread: deque[_Check] = deque()
        self._check_of_start: _Check | None = None
        """Asks about the gradients that were there before the first backward."""
        self._already_bad: set[int] = set()
        """The leaves whose gradients were not finite to begin with, which is no fault of this run."""

    def restart(self) -> None:
        self._has_logged_nan = False
        self._is_done_with_nan = False
        self._unread.clear()
        self._check_of_start = None
        self._already_bad = set()

    def finish(self) -> None:
        """Read the answers that are still on their way from a GPU."""
        if not compat.is_capturing_graph():
            self._read_answers(leave_at_most=0)

    def before(self, run: RunningBackward) -> None:
        """Note the gradients that are bad already, and hook the nodes if a NaN is being looked for."""
        if self._state.used_gradients.by_weight and not run.inputs:
            self._state.used_gradients.before_backward(run.leaves, Moment(run.graph.time, run.location.site))
        if self._check_of_start is None and self._checks_values():
            self._check_of_start = self._ask(run, run.leaves, [])
            self._unread.append(self._check_of_start)
        if self._unread and not run.outer and self._checks_values():
            self._read_answers(leave_at_most=_MAX_UNREAD_CHECKS)
        if compat.backward_is_compiled():
            self._state.log.gap(Gap("compiled", site=run.location.site))
        elif self._state.use_nan_hooks and self._checks_values():
            run.nan_hooks = run.outer.nan_hooks if run.outer and run.outer.nan_hooks else NanHooks()
            run.nan_hooks.attach(run.graph.runs)

    def after(self, run: RunningBackward, result: object) -> None:
        """Check the gradients. `result` is what `autograd.grad` returns; a plain backward leaves them on the leaves."""
        notes = self._state.log.notes
        returned = tensors_in(result) if result else []
        leaves = run.leaves
        if run.graph.targets is not None:
            leaves = [leaf for leaf in leaves if leaf.accumulator in run.graph.targets]
        time = (run.outer or run).graph.time
        for _, _, weight in leaves:
            if weight != NONE:
                record = notes.weights[weight]
                record.has_gradient = True
                if not result:
                    record.last_gradient = time
                    if not record.first_gradient:
                        record.first_gradient = time
        if not run.inputs:
            self._state.used_gradients.after_backward(leaves)
        if run.outer:  # a reentrant checkpoint: its leaves are judged once the whole backward is over
            run.outer.leaves += [leaf for leaf in leaves if compat.gradient_of(leaf.tensor) is not None]
        elif not self._is_done_with_nan and self._checks_values():
            self._check(run, leaves, returned)
        if self._state.measurements.values and not run.outer:
            self._measure(leaves, run.graph.time, with_gradients=not returned and self._checks_values())

    def _measure(self, leaves: list[Leaf], time: int, with_gradients: bool) -> None:
        measurements = self._state.measurements
        for leaf in leaves:
            if not measurements.has_first_value(leaf.weight):
                measurements.measure(leaf.tensor, NONE, leaf.weight, time)
            if with_gradients:
                measurements.measure_gradient(compat.gradient_of(leaf.tensor), leaf.weight, time)

    def _checks_values(self) -> bool:
        """A scaler looks at the gradients itself, so under one they are checked only once it has skipped a step."""
        if self._state.loss_is_scaled and not self._state.use_nan_hooks:
            return False
        return not (compat.in_func_transform() or compat.is_capturing_graph())

    def _check(self, run: RunningBackward, leaves: list[Leaf], returned: list[Tensor]) -> None:
        """Ask whether the gradients are finite. On a GPU the answer is left for a later backward to read."""
        state = self._state
        if self._is_plainly_finite(leaves, returned):
            return
        check = self._ask(run, leaves, returned)
        if compat.uses_gpu() and not run.nan_hooks and not state.loss_is_scaled:
            self._unread.append(check)
            return
        self._read_answers(leave_at_most=0)
        bad = self._newly_bad(check)
        if bad is None and state.loss_is_scaled:  # the scaler has found its scale
            state.use_nan_hooks = state.non_finite_values.enabled
        loss = state.non_finite_values.origin_of(tensors_in(run.outputs)) if state.non_finite_values.enabled else None
        if (bad is None and loss is None) or self._is_done_with_nan:
            return
        bad = bad or []
        accumulators = [leaves[position].accumulator for position in bad]
        if state.loss_is_scaled and loss is None and self._may_be_overflow(run, accumulators):
            return
        record = _record(check, bad)
        # After a step on NaN any formula can go wrong, and tells nothing of the first.
        is_spoilt = self._has_logged_nan and not all_known_finite([leaf.tensor for leaf in self._sharded(run.leaves)])
        if run.nan_hooks and not is_spoilt:
            record = run.nan_hooks.blame(accumulators, record.backward, record.weights)
        record.loss = loss
        record.scaled = state.loss_is_scaled
        self._log_non_finite(record, check, had_hooks=run.nan_hooks is not None)

    def _is_plainly_finite(self, leaves: list[Leaf], returned: list[Tensor]) -> bool:
        """Return True in the usual case on the CPU, which needs no record of the question. False decides nothing."""
        state = self._state
        if self._unread or self._already_bad or state.loss_is_scaled or state.non_finite_values.enabled:
            return False
        if compat.uses_gpu() or compat.sharded_parameters():
            return False
        return not non_finite(returned or [compat.gradient_of(leaf.tensor) for leaf in leaves])

    def _may_be_overflow(self, run: RunningBackward, accumulators: list[compat.Node]) -> bool:
        """Return whether a scaler may yet cure these bad gradients by lowering its scale."""
        if run.nan_hooks and run.nan_hooks.no_scale_would_help(accumulators):
            return False
        scale = self._state.loss_scale
        return scale is None or compat.isolated(Tensor.item)(scale) > _HOPELESS_SCALE

    def _ask(self, run: RunningBackward, leaves: list[Leaf], returned: list[Tensor]) -> _Check:
        owners = self._sharded(leaves)
        gradients: list[Any] = returned or [compat.gradient_of(leaf.tensor) for leaf in leaves]
        if owners is not leaves and not returned:  # FSDP hands a gradient on, unless it is told to accumulate
            gradients = [
                compat.gradient_of(owner.tensor) if own is None else own
                for own, owner in zip(gradients, owners, strict=True)
            ]
        answer = FiniteCheck(gradients, may_wait=run.nan_hooks is not None)
        leaf_ids = [id(owner.tensor) for owner in owners]
        weights = [owner.weight for owner in owners]
        nodes = array("q", run.graph.walk.ids.values())  # a list would take five times the memory
        return _Check(answer, run.graph.time, nodes, leaf_ids, weights, not returned)

    def _sharded(self, leaves: list[Leaf]) -> list[Leaf]:
        """Return the leaves with the user's own parameters in place of the copies that `fully_shard` puts in a graph."""
        parameters = compat.sharded_parameters()
        if not parameters:
            return leaves
        owners = []
        for leaf in leaves:
            parameter = parameters.get(id(leaf.tensor))
            if parameter is None:
                owners.append(leaf)
            else:
                weight = self._state.weights.add(parameter, compat.storage_of(parameter))
                owners.append(Leaf(leaf.accumulator, parameter, weight))
        return owners

    def _read_answers(self, leave_at_most: int) -> None:
        """Read the answers that have arrived, oldest first, and wait for more if too many are left."""
        while self._unread and (len(self._unread) > leave_at_most or self._unread[0].answer.is_ready()):
            check = self._unread.popleft()
            if check is self._check_of_start:
                self._already_bad = {check.leaf_ids[position] for position in check.answer.bad_positions()}
                continue
            bad = self._newly_bad(check)
            # A backward that ran before the first NaN was known had no hooks, and so has nothing to add.
            if bad is not None and not self._has_logged_nan:
                self._log_non_finite(_record(check, bad), check, had_hooks=False)

    def _newly_bad(self, check: _Check) -> list[int] | None:
        """Return the positions of the leaves that a backward gave a bad gradient, or None if all is well."""
        bad = check.answer.bad_positions()
        if not check.of_leaves:
            return list(range(len(check.weights))) if bad else None
        if self._already_bad:
            self._already_bad &= {check.leaf_ids[position] for position in bad}
            bad = [position for position in bad if check.leaf_ids[position] not in self._already_bad]
        return bad or None

    def _log_non_finite(self, record: NonFinite, check: _Check, had_hooks: bool) -> None:
        """Log the first bad backward, and one more if that is what it takes to see the formula."""
        state = self._state
        state.log.notes.non_finite.append(record)
        state.log.needed_times.update(check.nodes, (check.time,))
        state.log.needed_times.update([record.loss.made.time] if record.loss else [])
        state.use_nan_hooks = not had_hooks
        self._is_done_with_nan = self._has_logged_nan or record.node is not None or record.loss is not None
        self._has_logged_nan = True


def _record(check: _Check, bad: list[int]) -> NonFinite:
    weights = (check.weights[position] for position in bad)
    return NonFinite(check.time, tuple(weight for weight in weights if weight != NONE))
