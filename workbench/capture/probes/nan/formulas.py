"""Notices NaN and infinite gradients, and finds the backward formula that made the first."""

import math
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.capture import compat
from workbench.capture.compat import AccumulateGrad, Node
from workbench.capture.live.memory import can_read_values
from workbench.capture.live.saves import saves_of

_FLOAT = torch.float32
_FORM = attrgetter("dtype", "is_cpu", "is_nested", "requires_grad")
_USUAL_FORMS = {(_FLOAT, True, False, False), (torch.float64, True, False, False)}
_HUGE = 1e25
"""A scaled gradient of this size may overflow even in float32."""
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class Culprit(NamedTuple):
    """A node that turned finite gradients into others, in the fields of `NonFinite`."""

    node: int
    produced: str
    inputs: tuple[tuple[str, str], ...]
    forward_was_finite: bool


def readable_values(tensor: Tensor | None) -> Tensor | None:
    """Return a tensor's floating-point numbers as a plain real tensor, or None where they cannot be read."""
    if tensor is not None and type(tensor) not in _PLAIN_TYPES:
        tensor = compat.local_shard(tensor)
    if tensor is None or type(tensor) not in _PLAIN_TYPES:
        return None
    if tensor.is_sparse:
        tensor = compat.sparse_values(tensor)
    if not can_read_values(tensor):
        return None
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor if tensor.is_floating_point() and tensor.element_size() > 1 else None


def _is_non_finite(tensor: Tensor | None) -> bool:
    """Return whether a NaN or an infinity was seen in the tensor."""
    values = None if are_plainly_finite([tensor]) else readable_values(tensor)
    return values is not None and not values.isfinite().all()


@compat.isolated
def all_known_finite(tensors: Sequence[Tensor | None]) -> bool:
    """Return whether every one of the tensors could be read, and is finite."""
    for tensor in tensors:
        if tensor is None or not tensor.numel():
            continue
        values = readable_values(tensor)
        if values is None or not values.isfinite().all():
            return False
    return True


def are_plainly_finite(tensors: Sequence[Any]) -> bool:
    """Return True for finite tensors of the usual sort on the CPU. This takes no loop in Python. False decides nothing."""
    if set(map(type, tensors)) != {Tensor} or compat.has_dispatch_modes():
        return False
    if not _USUAL_FORMS.issuperset(map(_FORM, tensors)) or not compat.have_memory(tensors):
        return False
    return math.isfinite(sum(map(compat.item_of, map(compat.sum_of, tensors))))


def non_finite(gradients: Sequence[Tensor | None]) -> list[int]:
    """Return the positions of the gradients with a NaN or infinity. If there are none, this synchronises once."""
    if not gradients or are_plainly_finite(gradients) or math.isfinite(_total(gradients)):
        return []
    return _non_finite_among(gradients)  # finite values can add up to infinity, so there may be none


@compat.isolated
def _non_finite_among(gradients: Sequence[Tensor | None]) -> list[int]:
    return [position for position, gradient in enumerate(gradients) if _is_non_finite(gradient)]


@compat.isolated
def _total(gradients: Sequence[Tensor | None]) -> float:
    """Return the sum of all the values that can be read."""
    total = 0.0
    on_devices = []
    for gradient in gradients:
        if (values := readable_values(gradient)) is not None:
            part = values.detach().sum(dtype=_FLOAT if values.element_size() < 4 else None)
            if part.is_cpu:
                total += part.item()
            else:
                on_devices.append(part)
    if on_devices:
        total += torch.stack([part.to(on_devices[0].device) for part in on_devices]).sum().item()
    return total


class NanHooks:
    """Hooks on every node of one backward, which follow non-finite values from the node that made them."""

    def __init__(self) -> None:
        self._handles: list[Any] = []
        self._culprits: list[Culprit] = []
        self._tainted: dict[Node, int] = {}
        """For each node that was given non-finite values, the position of their culprit."""
        self._may_be_overflows: set[int] = set()
        """The positions of the culprits whose values a smaller loss scale might have kept finite."""

    def attach(self, nodes: dict[Node, int]) -> None:
        for node, own_id in nodes.items():
            if type(node) is not AccumulateGrad:
                self._handles.append(node.register_hook(partial(self._after, node, own_id)))

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()

    @compat.isolated
    def _after(
        self, node: Node, own_id: int, produced: Sequence[Tensor | None], given: Sequence[Tensor | None]
    ) -> None:
        try:
            for gradient, (below, _) in zip(produced, node.next_functions, strict=False):
                if gradient is not None and below is not None and _is_non_finite(gradient):
                    self._follow(node, own_id, below, gradient, given)
        except Exception:  # this runs inside the user's backward, so the culprit had better stay unknown
            return

    def _follow(self, node: Node, own_id: int, below: Node, gradient: Tensor, given: Sequence[Tensor | None]) -> None:
        """Note who is to blame for a non-finite gradient that goes from a node to the one below it."""
        latest = len(self._culprits) - 1
        if all_known_finite(given):
            self._culprits.append(_describe(node, own_id, gradient, given))
            self._tainted.setdefault(below, latest + 1)
            if _may_be_overflow(gradient, given):
                self._may_be_overflows.add(latest + 1)
        elif self._culprits:
            self._tainted.setdefault(below, self._tainted.get(node, latest))

    def no_scale_would_help(self, leaves: list[Node]) -> bool:
        """Return whether the first bad values to reach one of these leaves are more than an overflow."""
        culprits = [self._tainted[leaf] for leaf in leaves if leaf in self._tainted]
        return bool(culprits) and min(culprits) not in self._may_be_overflows

    def blame(self, leaves: list[Node]) -> Culprit | None:
        """Return the first culprit whose values got through to one of these leaves."""
        first = min((self._tainted[leaf] for leaf in leaves if leaf in self._tainted), default=0)
        return self._culprits[first] if self._culprits else None


def _may_be_overflow(gradient: Tensor, given: Sequence[Tensor | None]) -> bool:
    incoming = [values for tensor in given if (values := readable_values(tensor)) is not None and values.numel()]
    is_half = any(tensor.dtype is torch.float16 for tensor in (gradient, *incoming))
    return is_half or any(values.abs().max() > _HUGE for values in incoming)


def _describe(node: Node, own_id: int, gradient: Tensor, given: Sequence[Tensor | None]) -> Culprit:
    """Say what a node produced, and what it read in the elements that went wrong."""
    values = readable_values(gradient)
    assert values is not None
    bad = ~values.isfinite()
    operands = [(save.slot, readable_values(save.tensor)) for save in saves_of(node)]
    if given:
        operands.append(("incoming gradient", readable_values(given[0])))
    inputs = []
    forward_was_finite = True
    for slot, operand in operands:
        if operand is None:
            continue
        if operand.numel() == 1:
            inputs.append((slot, listed_values(operand)))
        elif operand.shape == bad.shape:
            operand = operand[bad.to(operand.device)]
            inputs.append((slot, listed_values(operand)))
        else:
            inputs.append((slot, f"between {float(operand.min()):.6g} and {float(operand.max()):.6g}"))
        if not slot.startswith("result") and not operand.isfinite().all():
            forward_was_finite = False
    return Culprit(own_id, bad_values(values), tuple(inputs), forward_was_finite)


def bad_values(values: Tensor) -> str:
    """Return 'nan, inf in 3 of 10 places'."""
    is_bad = ~values.isfinite()
    return f"{listed_values(values[is_bad])} in {int(is_bad.sum())} of {is_bad.numel()} places"


def listed_values(values: Tensor) -> str:
    """List the first three distinct values."""
    distinct = list(dict.fromkeys(f"{value:.6g}" for value in values.flatten()[:200].tolist()))
    return ", ".join(distinct[:3]) + (", …" if len(distinct) > 3 else "")
