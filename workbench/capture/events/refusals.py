"""Describes a write that autograd refused, from the state of its target."""

from types import FrameType
from typing import Any

from torch import Tensor

from workbench.capture import compat
from workbench.capture.live.saves import tensors_in
from workbench.capture.program.stacks import Place
from workbench.capture.state import State
from workbench.trace.records import Refusal
from workbench.trace.tables import NONE

_VIEW_REASONS = {
    "MULTI_OUTPUT_NODE": "multi_view",
    "NO_GRAD_MODE": "no_grad_view",
    "INFERENCE_MODE": "no_grad_view",
    "IN_CUSTOM_FUNCTION": "function_view",
}
_MOST_REFUSALS = 20


def log_refusal(
    state: State, error: BaseException, name: str, targets: list[Tensor], operands: Any, place: Place, frame: FrameType
) -> None:
    if not isinstance(error, RuntimeError) or not any(phrase in str(error) for phrase in compat.REFUSED_ERRORS):
        return
    refusals, tensors = state.log.notes.refusals, tensors_in(operands)
    if len(refusals) >= _MOST_REFUSALS:
        return
    for tensor in targets or tensors:
        reason: Any = _reason(tensor)
        if reason and (targets or (reason in _VIEW_REASONS.values() and compat.version_of(tensor) > 0)):
            storage, scopes, time = compat.storage_of(tensor), state.scopes(place, frame), state.log.now()
            own = [holder.name for holder in reversed(scopes.holders_of(tensor))]
            names = tuple(dict.fromkeys((*own[:1], *scopes.of_storage(storage))))
            has_graph = any(other is not tensor and other.requires_grad for other in tensors)
            layout, made = state.log.layout(tensor), _made_at(state, tensor)
            refusals.append(
                Refusal(time, place.site, name, reason, names, layout, storage, made, has_graph, not targets)
            )
            state.log.pinned.add(time)
            return


def _reason(tensor: Tensor) -> str:
    if tensor.is_inference():
        return "inference"
    if reason := _VIEW_REASONS.get(compat.view_kind(tensor)):
        return reason
    base = compat.base_of(tensor)
    if base.requires_grad and base.grad_fn is None:
        return "leaf" if base is tensor else "leaf_view"
    return ""


def _made_at(state: State, tensor: Tensor) -> int:
    try:
        node = tensor.grad_fn
    except RuntimeError:  # a view whose base has been written to since
        return NONE
    return NONE if node is None else state.nodes.site_of(state.nodes.identify(node))
