"""Describes a write that autograd refused, from the state of its target."""

from typing import Any

from torch import Tensor
from torch.nn import Parameter

from workbench.capture import compat
from workbench.capture.parts import Parts
from workbench.capture.program.scopes import Scopes
from workbench.capture.program.stacks import Location
from workbench.trace.records import Refusal
from workbench.trace.tables import NONE

_VIEW_REASONS = {
    "MULTI_OUTPUT_NODE": "multi_view",
    "NO_GRAD_MODE": "no_grad_view",
    "INFERENCE_MODE": "no_grad_view",
    "IN_CUSTOM_FUNCTION": "function_view",
}
_MAX_REFUSALS = 20


def log_refusal(
    parts: Parts, name: str, targets: list[Tensor], operands: list[Tensor], location: Location, scopes: Scopes
) -> None:
    """Log a refusal. A call without targets is no write itself, but has used a view that was written to earlier."""
    if len(parts.log.notes.refusals) >= _MAX_REFUSALS:
        return
    candidates = targets if targets else [operand for operand in operands if _is_written_view(operand)]
    tensor = next((candidate for candidate in candidates if _reason(candidate)), None)
    if tensor is None:
        return
    time = parts.log.now()
    reason: Any = _reason(tensor)
    base = compat.base_of(tensor)
    refusal = Refusal(
        time=time,
        site=location.site,
        call=name,
        reason=reason,
        names=_names_of(tensor, scopes),
        layout=parts.log.layout(tensor),
        storage=compat.storage_of(tensor),
        made=_made_at(parts, tensor),
        value_has_graph=any(other is not tensor and other.requires_grad for other in operands),
        at_use=not targets,
        is_parameter=isinstance(base, Parameter),
        is_trained=reason.startswith("leaf") and _is_trained(base, scopes),
        leaves=_leaf_variables(scopes),
    )
    parts.log.notes.refusals.append(refusal)
    parts.log.needed_times.add(time)


def _is_trained(leaf: Tensor, scopes: Scopes) -> bool:
    groups = [group for _, optimizer in scopes.names.optimizers for group in vars(optimizer).get("param_groups", ())]
    return compat.gradient_of(leaf) is not None or any(leaf is other for group in groups for other in group["params"])


def _leaf_variables(scopes: Scopes) -> tuple[str, ...]:
    variables = [named for named in scopes.names.tensors if not named.holder.steps]
    return tuple(holder.root for holder, tensor in variables if _reason(tensor).startswith("leaf"))


def _is_written_view(tensor: Tensor) -> bool:
    return _reason(tensor) in _VIEW_REASONS.values() and compat.version_of(tensor) > 0


def _names_of(tensor: Tensor, scopes: Scopes) -> tuple[str, ...]:
    """Return the tensor's innermost name, followed by the other names of its memory."""
    innermost = [holder.name for holder in scopes.holders_of(tensor)[-1:]]
    of_memory = scopes.of_storage(compat.storage_of(tensor))
    return tuple(dict.fromkeys([*innermost, *of_memory]))


def _reason(tensor: Tensor) -> str:
    """Return why autograd would refuse a write to the tensor, or '' if it would not."""
    if tensor.is_inference():
        return "inference"
    if reason := _VIEW_REASONS.get(compat.view_kind(tensor)):
        return reason
    base = compat.base_of(tensor)
    if base.requires_grad and base.grad_fn is None:
        return "leaf" if base is tensor else "leaf_view"
    return ""


def _made_at(parts: Parts, tensor: Tensor) -> int:
    """Return the site that made the tensor, if that is known."""
    try:
        node = tensor.grad_fn
    except RuntimeError:  # a view whose base has been written to since
        return NONE
    return NONE if node is None else parts.graphs.nodes.site_of(parts.graphs.nodes.identify(node))
