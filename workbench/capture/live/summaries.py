"""Summarises a tensor's present values, without changing anything that the program could notice."""

import math

import torch
from torch import Tensor

from workbench.capture import compat
from workbench.capture.live.memory import can_read_values
from workbench.trace.records import Layout
from workbench.trace.waypoints import Reading, Statistics

_VALUES_AT_A_TIME = 1 << 20
"""The copy in double precision is made in pieces, since a large model leaves no room for a whole one."""


def reading_of(name: str, tensor: Tensor) -> Reading:
    """Return a tensor's shape, version and statistics. This waits for the device."""
    shape = () if tensor.is_nested else tuple(tensor.shape)
    nbytes = math.prod(shape) * tensor.element_size()
    layout = Layout(str(tensor.dtype).removeprefix("torch."), shape, str(tensor.device), nbytes)
    version = compat.version_of(tensor)
    return Reading(name, layout, None if version < 0 else version, _statistics(tensor))


@compat.isolated
def _statistics(tensor: Tensor) -> Statistics | None:
    if tensor.is_complex() or tensor.is_quantized or not can_read_values(tensor):
        return None
    minimum, maximum = math.inf, -math.inf
    total = norm = 0.0
    count = 0
    for piece in tensor.detach().reshape(-1).split(_VALUES_AT_A_TIME):
        values = piece.cpu().double()
        finite = values[values.isfinite()]
        if finite.numel():
            minimum = min(minimum, float(finite.min()))
            maximum = max(maximum, float(finite.max()))
            total += float(finite.sum())
            norm = math.hypot(norm, float(torch.linalg.vector_norm(finite)))
            count += finite.numel()
    if not count:
        return Statistics(math.nan, math.nan, math.nan, math.nan, tensor.numel())
    return Statistics(minimum, total / count, maximum, norm, tensor.numel() - count)
