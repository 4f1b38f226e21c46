"""Keeps a record of each optimizer: which weights it holds, and when it stepped."""

import weakref

from torch.optim import Optimizer

from workbench.capture import compat
from workbench.capture.live.weights import Weights
from workbench.capture.log import Log
from workbench.capture.program.scopes import Scopes
from workbench.trace.records import Moment, OptimizerUse
from workbench.trace.tables import NONE

_MAX_RECORDS = 200
"""A loop may build a new optimizer in every iteration."""


class KnownOptimizers:
    def __init__(self, log: Log, weights: Weights) -> None:
        self._log = log
        self._weights = weights
        self._known: dict[int, tuple[weakref.ref[Optimizer], OptimizerUse]] = {}

    def restart(self) -> None:
        self._known.clear()

    def note_step(self, optimizer: Optimizer, step: Moment, found_gradients: bool) -> None:
        record = self._record_of(optimizer)
        if record is None:
            return
        if not record.first_step:
            record.first_step = step.time
            record.site = step.site
            self._read_groups(optimizer, record)
        record.last_step = step.time
        record.found_gradients |= found_gradients

    def name(self, scopes: Scopes) -> None:
        """Name the optimizers that the user's variables hold, and read again what all living ones hold."""
        for holder, optimizer in scopes.names.optimizers:
            record = self._record_of(optimizer)
            if record and not record.name:
                record.name = holder.name
        for reference, record in self._known.values():
            if (living := reference()) is not None:
                self._read_groups(living, record)

    def _record_of(self, optimizer: Optimizer) -> OptimizerUse | None:
        """Return an optimizer's record, which is added on first use while there is room."""
        if id(optimizer) in self._known:
            reference, record = self._known[id(optimizer)]
            if reference() is optimizer:
                return record
        records = self._log.notes.optimizer_uses
        if len(records) >= _MAX_RECORDS:
            return None
        records.append(OptimizerUse())
        self._known[id(optimizer)] = (weakref.ref(optimizer), records[-1])
        return records[-1]

    def _read_groups(self, optimizer: Optimizer, record: OptimizerUse) -> None:
        groups = []
        for group in vars(optimizer).get("param_groups", ()):
            weights = [self._weights.add(leaf, compat.storage_of(leaf)) for leaf in group["params"]]
            groups.append(tuple(weights))
            for leaf, weight in zip(group["params"], weights, strict=True):
                if weight != NONE:
                    self._log.notes.weights[weight].optimizer = id(optimizer)
                    self._log.notes.weights[weight].trainable = leaf.requires_grad
        record.groups = tuple(groups)
