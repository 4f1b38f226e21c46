"""Looks whether each backward's loss and gradients are finite, and searches for the cause when they may not be.

A search reads the result of every call and hooks every node, so it is made only where it is likely to pay: under `--nan`,
in the backward after a bad one, and from a line that first computes in a later iteration up to the next backward.
"""

import math
from array import array
from collections import deque
from collections.abc import Collection, Mapping
from operator import attrgetter
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.capture import compat, schedule
from workbench.capture.live.nodes import Leaf
from workbench.capture.live.saves import tensors_in
from workbench.capture.parts import Parts
from workbench.capture.probe import Glance, Probe, RunningBackward, TorchCall
from workbench.capture.probes.nan.finite_check import FiniteCheck
from workbench.capture.probes.nan.formulas import NanHooks, all_known_finite, are_plainly_finite, non_finite
from workbench.capture.probes.nan.values import NonFiniteValues, first_saved
from workbench.capture.program.stacks import Location
from workbench.options import Options
from workbench.trace.records import Gap, Moment, NonFinite, NonFiniteValue
from workbench.trace.tables import NONE

_GRADIENT = attrgetter("grad")
_MAX_UNREAD_CHECKS = 256
"""Far more backwards than a GPU can have in its queue."""
_HOPELESS_SCALE = 2**-8
"""Gradients that are not finite even at so small a loss scale are no overflow."""
_SECONDS_PER_READ = 5e-5
_SECONDS_PER_BYTE = 1e-9
"""What a search costs for each call and each hook."""


class _Check(NamedTuple):
    """The question whether one backward's gradients are finite. It holds no graph, so it can wait for its answer."""

    answer: FiniteCheck
    """Of the gradients, and then of the loss."""
    time: int
    nodes: Collection[int]
    leaf_ids: list[int]
    weights: list[int]
    gradient_count: int
    of_leaves: bool
    """False if the gradients are those that `autograd.grad` returned."""


class NanProbe(Probe):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._always_searches = False
        self._is_searching = False
        self._budget = schedule.Budget()
        """For the searches that a new line begins."""
        self._values = NonFiniteValues()
        self._hooks: NanHooks | None = None
        self._loss_origin: NonFiniteValue | None = None
        self._doubts_loss = False
        """Whether the running backward's loss is not known to be finite."""
        self._is_scaled = False
        self._scale: Tensor | None = None
        """The scaler's own tensor, which is read only after a backward has gone wrong."""
        self._unread: deque[_Check] = deque()

    def begin(self, options: Options) -> None:
        self.finish({})
        self._always_searches |= options.nan
        self._search(False)
        self._has_logged_nan = False
        self._is_done = False
        self._check_of_start: _Check | None = None
        """Asks about the gradients that were there before the first backward."""
        self._already_bad: set[int] = set()
        """The leaves whose gradients were not finite to begin with, which is no fault of this run."""

    def _search(self, is_needed: bool) -> None:
        self._is_searching = is_needed or self._always_searches
        self._schedule.wants_results = self._is_searching

    def finish(self, variables: Mapping[str, Any]) -> None:
        """Read the answers that are still on their way from a GPU."""
        if not compat.is_capturing_graph():
            self._read_answers(leave_at_most=0)

    def on_new_place(self, location: Location, frame: FrameType) -> None:
        may_be_news = self._log.notes.backward_count and torch.is_grad_enabled() and not self._is_done
        if may_be_news and not compat.uses_gpu() and self._budget.is_open():
            self._schedule.wants_results = True

    def after_call(self, call: TorchCall) -> None:
        """Follow the values of a forward pass that are not finite."""
        is_scaling = call.location.caller_of(*compat.LOSS_SCALING) is not None
        if is_scaling:
            self._is_scaled = True
            if call.name == "mul" and type(call.arguments[1]) is Tensor:  # the product of the loss and the scale
                self._scale = call.arguments[1]
        if not self._schedule.wants_results or not _can_read_values() or compat.inside_backward():
            return
        if is_scaling and not self._values.origin_of(tensors_in(call.arguments)):
            return  # an overflow that begins here is the scaler's business

        def names_of(tensor: Tensor) -> tuple[str, ...]:
            return self._position.scopes(call.location, call.frame).of_storage(compat.storage_of(tensor))

        made = Moment(self._log.now(), call.location.site)
        self._values.after_call(call.name, call.arguments, call.result, made, names_of)
        if not self._is_searching:
            nbytes = self._log.notes.layouts[self._log.layout(call.result)].nbytes if type(call.result) is Tensor else 0
            self._budget.spend(_SECONDS_PER_READ + nbytes * _SECONDS_PER_BYTE)
            self._schedule.wants_results = self._budget.is_open()

    def before_backward(self, run: RunningBackward) -> None:
        """Note the gradients that are bad already, look at the loss, and hook the nodes for a search."""
        if not _can_read_values():
            self._log.gap(Gap("unread"))
            return
        if self._check_of_start is None:
            self._check_of_start = self._ask(run, [], [])
            self._unread.append(self._check_of_start)
        if not run.outer:
            self._read_answers(leave_at_most=_MAX_UNREAD_CHECKS)
            self._hooks = NanHooks() if self._schedule.wants_results else None
            self._look_at_loss(run)
        if compat.backward_is_compiled():
            self._log.gap(Gap("compiled", site=run.location.site))
            self._hooks = None
        elif self._hooks and self._may_hook(run):
            self._hooks.attach(run.graph.runs)
            (run.outer or run).clean_ups.append(self._hooks.detach)

    def _may_hook(self, run: RunningBackward) -> bool:
        if self._is_searching:
            return True
        seconds = len(run.graph.runs) * _SECONDS_PER_READ
        self._budget.spend(seconds)
        return seconds < schedule.ALLOWANCE

    def _look_at_loss(self, run: RunningBackward) -> None:
        """Find where a loss stopped being finite, while its graph is still whole. On a GPU only a search waits for that."""
        is_search = self._schedule.wants_results
        self._loss_origin = self._values.origin_of(tensors_in(run.outputs)) if is_search else None
        self._doubts_loss = not self._is_done
        if self._doubts_loss and self._loss_origin is None and (is_search or not compat.uses_gpu()):
            is_plainly_finite = run.loss is not None and math.isfinite(run.loss)
            self._doubts_loss = not is_plainly_finite and bool(non_finite(self._losses(run)))
            if self._doubts_loss:
                scopes = self._position.scopes(run.location, run.frame)
                self._loss_origin = first_saved(run.graph.runs, self._graphs.nodes, scopes)

    def after_backward(self, run: RunningBackward, returned: list[Tensor]) -> None:
        """Ask whether the loss and the gradients are finite. On a GPU the answer is left for a later backward to read."""
        if run.outer:  # a reentrant checkpoint: its leaves are judged once the whole backward is over
            return
        hooks, self._hooks = self._hooks, None
        self._search(False)
        losses = self._losses(run) if self._doubts_loss else []
        if self._is_done or not _can_read_values() or (not losses and self._is_plainly_finite(run, returned)):
            return
        check = self._ask(run, returned, losses)
        if compat.uses_gpu() and not hooks:
            self._unread.append(check)
            return
        self._read_answers(leave_at_most=0)
        bad = self._newly_bad(check)
        record = _record(check, bad or [], loss=self._loss_origin)
        if self._is_done or (bad is None and record.loss_was_finite):
            return
        accumulators = [run.leaves[position].accumulator for position in bad or []]
        if self._is_scaled and record.loss_was_finite and self._may_be_overflow(hooks, accumulators):
            self._search(True)  # the scaler skips this step, and the next backward will show whether that helps
            return
        # After a step on NaN anything can go wrong, and tells nothing of the first.
        if self._has_logged_nan and not all_known_finite([leaf.tensor for leaf in self._sharded(run.leaves)]):
            record.loss = None
        elif hooks and (culprit := hooks.blame(accumulators)):
            record.node, record.produced, record.inputs, record.forward_was_finite = culprit
        self._log_non_finite(record, check)

    def before_glance(self, glance: Glance) -> bool:
        self._doubts_loss = False
        self._loss_origin = None
        if self._unread or self._already_bad or compat.in_func_transform():
            return False
        return self._is_done or math.isfinite(glance.loss)

    def after_glance(self, glance: Glance) -> bool:
        return self._is_done or are_plainly_finite(list(map(_GRADIENT, glance.leaves)))

    @compat.isolated
    def _losses(self, run: RunningBackward) -> list[Tensor]:
        """Return the single numbers from which a plain backward starts. Other outputs may hold masks, or be used only in part."""
        losses = [] if run.inputs else [output for output in tensors_in(run.outputs) if output.numel() == 1]
        if self._is_scaled:  # the scale may have made an infinity, but not a NaN
            return [loss.nan_to_num(nan=math.nan, posinf=0, neginf=0) for loss in losses if type(loss) is Tensor]
        return losses

    def _is_plainly_finite(self, run: RunningBackward, returned: list[Tensor]) -> bool:
        """Return True in the usual case on the CPU, which needs no record of the question. False decides nothing."""
        if self._unread or self._already_bad or self._loss_origin or compat.uses_gpu() or compat.sharded_parameters():
            return False
        return are_plainly_finite(returned or [compat.gradient_of(leaf.tensor) for leaf in run.leaves])

    def _may_be_overflow(self, hooks: NanHooks | None, accumulators: list[compat.Node]) -> bool:
        """Return whether a scaler may yet cure these bad gradients by lowering its scale."""
        if hooks and hooks.no_scale_would_help(accumulators):
            return False
        return self._scale is None or compat.isolated(Tensor.item)(self._scale) > _HOPELESS_SCALE

    def _ask(self, run: RunningBackward, returned: list[Tensor], losses: list[Tensor]) -> _Check:
        owners = self._sharded(run.leaves)
        gradients: list[Any] = returned or [compat.gradient_of(leaf.tensor) for leaf in run.leaves]
        if owners is not run.leaves and not returned:  # FSDP hands a gradient on, unless it is told to accumulate
            gradients = [
                compat.gradient_of(owner.tensor) if own is None else own
                for own, owner in zip(gradients, owners, strict=True)
            ]
        answer = FiniteCheck([*gradients, *losses])
        leaf_ids = [id(owner.tensor) for owner in owners]
        weights = [owner.weight for owner in owners]
        nodes = array("q", run.graph.walk.ids.values())  # a list would take five times the memory
        return _Check(answer, run.graph.time, nodes, leaf_ids, weights, len(gradients), not returned)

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
                weight = self._graphs.weights.add(parameter, compat.storage_of(parameter))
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
            record = _record(check, bad or [], loss=None)
            # A backward that ran before the first NaN was known had no hooks, and so has nothing to add.
            if (bad is None and record.loss_was_finite) or self._has_logged_nan:
                continue
            if self._is_scaled and record.loss_was_finite:
                self._search(True)
            else:
                self._log_non_finite(record, check)

    def _newly_bad(self, check: _Check) -> list[int] | None:
        """Return the positions of the leaves that a backward gave a bad gradient, or None if all gradients are well."""
        bad = [position for position in check.answer.bad_positions() if position < check.gradient_count]
        if not check.of_leaves:
            return list(range(len(check.weights))) if bad else None
        if self._already_bad:
            self._already_bad &= {check.leaf_ids[position] for position in bad}
            bad = [position for position in bad if check.leaf_ids[position] not in self._already_bad]
        return bad or None

    def _log_non_finite(self, record: NonFinite, check: _Check) -> None:
        """Log the first bad backward, and one more if that is what it takes to see the cause."""
        record.scaled = self._is_scaled
        self._log.notes.non_finite.append(record)
        self._log.needed_times.update(check.nodes, (check.time,), [record.loss.made.time] if record.loss else [])
        has_cause = record.loss.how != "saved" if record.loss else record.node is not None
        self._is_done = self._has_logged_nan or has_cause
        self._has_logged_nan = True
        self._search(not self._is_done)


def _can_read_values() -> bool:
    return not (compat.in_func_transform() or compat.is_capturing_graph() or compat.is_jit_tracing())


def _record(check: _Check, bad: list[int], loss: NonFiniteValue | None) -> NonFinite:
    weights = tuple(weight for position in bad if (weight := check.weights[position]) != NONE)
    loss_was_finite = loss is None and max(check.answer.bad_positions(), default=-1) < check.gradient_count
    return NonFinite(check.time, weights, loss=loss, loss_was_finite=loss_was_finite)
