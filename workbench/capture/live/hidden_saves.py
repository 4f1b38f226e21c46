"""Keeps track of the saves that no node shows.

A write to a view becomes a `CopySlices` node, which hides the real node inside it. And a checkpointed function saves
nothing, yet reads its weights and captured tensors again during backward.
"""

import re
import threading
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.capture import compat
from workbench.capture.live.memory import Geometry, geometry_of
from workbench.capture.live.saves import saves_of, tensors_in
from workbench.capture.live.weights import Weights
from workbench.capture.log import Log

_LINEAR = re.compile(r"add|sub|__rsub__|neg|sum|mean|cat|stack|clone|contiguous|to|view|reshape|flatten|__getitem__")


class HiddenSave(NamedTuple):
    slot: str
    route: str
    """'checkpoint' for a tensor that a checkpoint reads again, or '' for one whose version PyTorch checks."""
    storage: int
    geometry: Geometry | None
    layout: int
    weight: int
    version: int
    since: int
    """The time of the save."""
    site: int
    weak_storage: compat.WeakStorage


class SavedOperand(NamedTuple):
    """An operand that a write to a view is about to save, with its version before the write."""

    slot: str
    tensor: Tensor
    version: int


class _CheckpointedValue(NamedTuple):
    """What is known of memory that was made inside a checkpoint."""

    has_gradient: bool
    sources: dict[int, HiddenSave]
    """What went into it from outside the checkpoint, by storage."""


class HiddenSaves:
    def __init__(self, log: Log, weights: Weights) -> None:
        self._log = log
        self._weights = weights
        self.by_node: defaultdict[int, list[HiddenSave]] = defaultdict(list)
        self._saved_operands: dict[tuple[Any, ...], list[tuple[str, int]]] = {}
        """For each form of in-place call, the slots that it fills and the positions of the operands that go there."""
        self._recomputed_from: defaultdict[int, set[int]] = defaultdict(set)
        """For each node of a checkpoint, the storages that `by_node` lists for it."""
        self._in_checkpoint: dict[int, _CheckpointedValue] = {}

    def _describe(self, slot: str, route: str, tensor: Tensor, version: int, since: int, site: int) -> HiddenSave:
        storage = compat.storage_of(tensor)
        layout = self._log.layout(tensor)
        weight = self._weights.find(tensor, storage)
        weak_storage = compat.WeakStorage(tensor)
        return HiddenSave(slot, route, storage, geometry_of(tensor), layout, weight, version, since, site, weak_storage)

    def operands_saved_by(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[SavedOperand]:
        """Return the operands that a write to a view will save. Call this before the write."""
        if func.__name__ == "__setitem__":
            return [SavedOperand("indices", index, compat.version_of(index)) for index in tensors_in(args[1], 1)]
        operands = tensors_in([*args, *kwargs.values()])
        form = (func, *kwargs, *(operand.requires_grad for operand in operands))
        if form not in self._saved_operands:
            self._saved_operands[form] = _find_saved_operands(func, args, kwargs)
        saved = []
        for slot, position in self._saved_operands[form]:
            operand = operands[position]
            saved.append(SavedOperand(slot, operand, compat.version_of(operand)))
        return saved

    def add_write(self, node: int, operands: list[SavedOperand], since: int, site: int) -> None:
        """Note the saves of a write to a view, once it has been made."""
        for slot, tensor, version_before in operands:
            if compat.storage_of(tensor):
                version = compat.version_of(tensor) if slot == "result" else version_before
                self.by_node[node].append(self._describe(slot, "", tensor, version, since, site))

    def add_checkpointed(self, node: int, call: str, operands: list[Tensor], result: object, site: int) -> None:
        """Note what a call inside a checkpoint read from outside of it.

        That matters only once it meets a value with a gradient in a call whose derivative depends on its operands.
        Until then it is handed on from result to result.
        """
        sources: dict[int, HiddenSave] = {}
        has_gradient = False
        for tensor in operands:
            storage = compat.storage_of(tensor)
            has_gradient |= tensor.requires_grad
            if storage in self._in_checkpoint:
                value = self._in_checkpoint[storage]
                has_gradient |= value.has_gradient
                sources |= value.sources
            elif storage:
                version = compat.version_of(tensor)
                sources[storage] = self._describe("recomputed", "checkpoint", tensor, version, node, site)
        if call in ("detach", "__get__"):
            has_gradient = False
        if has_gradient and not _is_linear(call, operands):
            known = self._recomputed_from[node]
            self.by_node[node] += [save for storage, save in sources.items() if storage not in known]
            known.update(sources)
            sources = {}
        new_storages = set(map(compat.storage_of, tensors_in(result))) - set(map(compat.storage_of, operands))
        for storage in new_storages:
            self._in_checkpoint[storage] = _CheckpointedValue(has_gradient, sources)

    def forget(self, nodes: set[int]) -> None:
        """Drop the saves of nodes that are freed or gone."""
        for node in nodes:
            del self.by_node[node]
            self._recomputed_from.pop(node, None)
        self._in_checkpoint.clear()


def _is_linear(call: str, operands: list[Tensor]) -> bool:
    """Return whether a call's derivative is the same whatever values its tensors hold."""
    scales_by_a_number = call in ("mul", "div") and len(operands) <= 1
    return scales_by_a_number or _LINEAR.fullmatch(call) is not None


def _find_saved_operands(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, int]]:
    """Ask PyTorch what an in-place call saves, by making it on tensors without memory that are no views.

    A new thread has none of the user's modes and hooks, and its own sequence numbers.
    """
    found: list[tuple[str, int]] = []
    operands = tensors_in([*args, *kwargs.values()])
    forms = {id(operand): (operand.shape, operand.dtype, operand.requires_grad) for operand in operands}

    def run() -> None:
        meta_tensors: list[Tensor] = []

        def to_meta(value: Any) -> Any:
            if isinstance(value, Tensor):
                shape, dtype, requires_grad = forms[id(value)]
                meta_tensors.append(torch.empty(shape, dtype=dtype, device="meta", requires_grad=requires_grad).clone())
                return meta_tensors[-1]
            return type(value)(map(to_meta, value)) if type(value) in (list, tuple) else value

        try:
            func(*map(to_meta, args), **{name: to_meta(value) for name, value in kwargs.items()})
            storages = [compat.storage_of(tensor) for tensor in meta_tensors]
            for save in saves_of(meta_tensors[0].grad_fn):
                if (storage := compat.storage_of(save.tensor)) in storages:
                    found.append((save.slot, storages.index(storage)))
        except Exception:  # no meta kernel: a conflict in this node will be told as a gap
            found.clear()

    thread = threading.Thread(target=run, name="autograd-workbench probe")
    thread.start()
    thread.join()
    return found
