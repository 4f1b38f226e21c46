"""Notices NaN and infinite gradients, and finds the backward formula that made the first."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.capture import compat
from workbench.capture.compat import AccumulateGrad, Node
from workbench.capture.live.saves import saves_of
from workbench.trace.records import NonFinite

_FLOAT = torch.float32


class Culprit(NamedTuple):
    node: int
    produced: str
    inputs: tuple[tuple[str, str], ...]
    forward_was_finite: bool


def _values(tensor: Tensor | None) -> Tensor | None:
    """A tensor's numbers as a plain real tensor, where they can be read."""
    if tensor is None or tensor.is_meta or tensor.is_nested:
        return None
    if tensor.is_sparse:
        tensor = tensor._values()
    if (
        type(tensor) not in (Tensor, torch.nn.Parameter)
        or tensor.layout != torch.strided
        or not compat.storage_of(tensor)
    ):
        return None
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor if tensor.is_floating_point() and tensor.element_size() > 1 else None


def _is_finite(tensor: Tensor | None) -> bool:
    values = _values(tensor)
    return values is None or bool(values.isfinite().all())


def non_finite(gradients: Sequence[Tensor | None]) -> list[int]:
    """The positions of the gradients with a NaN or infinity. If there are none, this synchronises once."""
    if compat.has_dispatch_modes():
        with compat.aside():
            total = _total(gradients)
    else:
        total = _total(gradients)
    if math.isfinite(total):
        return []
    with compat.aside():  # finite values can add up to infinity
        return [position for position, gradient in enumerate(gradients) if not _is_finite(gradient)]


def _total(gradients: Sequence[Tensor | None]) -> float:
    total, on_devices = 0.0, []
    for gradient in gradients:
        if type(gradient) is Tensor and gradient.dtype is _FLOAT and gradient.is_cpu and not gradient.requires_grad:
            try:
                total += gradient.sum().item()
                continue
            except RuntimeError:  # a rare layout, for which asking first would cost every gradient more than this
                pass
        if (values := _values(gradient)) is not None:
            if values.is_cuda and torch.cuda.is_current_stream_capturing():
                return 0.0
            part = values.detach().sum(dtype=_FLOAT if values.element_size() < 4 else None)
            if part.is_cpu:
                total += part.item()
            else:
                on_devices.append(part)
    if on_devices:
        total += torch.stack([part.to(on_devices[0].device) for part in on_devices]).sum().item()
    return total


class NodeWatch:
    """Hooks on every node of one backward, which follow non-finite values from the node that made them."""

    def __init__(self) -> None:
        self._handles: list[Any] = []
        self._culprits: list[Culprit] = []
        self._tainted: dict[Node, Culprit] = {}

    def attach(self, nodes: dict[Node, int]) -> None:
        for node, this in nodes.items():
            if type(node) is not AccumulateGrad:
                self._handles.append(node.register_hook(partial(self._after, node, this)))

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()

    def _after(self, node: Node, this: int, produced: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> None:
        try:
            with compat.aside():
                for gradient, (below, _) in zip(produced, node.next_functions, strict=False):
                    if gradient is not None and below is not None and not _is_finite(gradient):
                        if all(map(_is_finite, given)):
                            self._culprits.append(_describe(node, this, gradient, given))
                            self._tainted.setdefault(below, self._culprits[-1])
                        elif culprit := self._tainted.get(node) or (self._culprits and self._culprits[-1]):
                            self._tainted.setdefault(below, culprit)
        except RuntimeError:  # a kind of tensor that cannot be inspected: the culprit stays unknown
            return

    def blame(self, leaves: list[Node], time: int, weights: tuple[int, ...]) -> NonFinite:
        """The first culprit whose values got through to one of these leaves."""
        reached = [culprit for leaf in leaves if (culprit := self._tainted.get(leaf))] or self._culprits
        if not reached:
            return NonFinite(time, weights)
        return NonFinite(time, weights, *min(reached, key=self._culprits.index))


def _describe(node: Node, this: int, gradient: Tensor, given: Sequence[Tensor | None]) -> Culprit:
    values = _values(gradient)
    assert values is not None
    bad = ~values.isfinite()
    produced = f"{_numbers(values[bad])} in {int(bad.sum())} of {bad.numel()} places"
    operands = [(save.slot, _values(save.tensor)) for save in saves_of(node)]
    inputs, forward_was_finite = [], True
    for slot, operand in [*operands, ("incoming gradient", _values(given[0]) if given else None)]:
        if operand is None or not operand.numel():
            continue
        if operand.shape == bad.shape or operand.numel() == 1:
            operand = operand.flatten() if operand.numel() == 1 else operand[bad.to(operand.device)]
            inputs.append((slot, _numbers(operand)))
        else:
            inputs.append((slot, f"between {float(operand.min()):.6g} and {float(operand.max()):.6g}"))
        forward_was_finite &= slot.startswith("result") or bool(operand.isfinite().all())
    return Culprit(this, produced, tuple(inputs), forward_was_finite)


def _numbers(values: Tensor) -> str:
    distinct = list(dict.fromkeys(f"{value:.6g}" for value in values.flatten()[:200].tolist()))
    return ", ".join(distinct[:3]) + (", …" if len(distinct) > 3 else "")
