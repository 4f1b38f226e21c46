"""Sorts the functions that reach the mode by how much attention they need."""

import re
import types
from enum import Enum, auto
from typing import Any


class Role(Enum):
    __hash__ = object.__hash__  # that of Enum is written in Python, and roles are looked up for every call

    QUIET = auto()  # makes no node and writes nothing
    GRAD = auto()  # reads `.grad`: quiet for a parameter, but it may warn for other tensors
    PURE = auto()  # writes only through `out=`
    UNKNOWN = auto()  # Python or custom code, which may write to any argument
    WRITE = auto()
    UNVERSIONED_WRITE = auto()
    NORM = auto()  # may update running statistics
    DETACH = auto()
    DATA = auto()
    SET_DATA = auto()
    NUMBER = auto()  # turns a tensor into Python numbers
    EXPOSE = auto()  # shares memory with another library
    REQUIRE_GRAD = auto()
    UNSAFE_VIEW = auto()  # a view with a version counter of its own


_BY_NAME = {
    Role.QUIET: r"size|dim|ndimension|numel|nelement|stride|storage_offset|element_size|data_ptr|get_device|is_\w+|"
    r"untyped_storage|__len__|__hash__|_is_view|_set_\w+|_record_function\w+|backward|grad|register_\w*hook|retain_grad",
    Role.NORM: r"batch_norm|instance_norm",
    Role.DETACH: r"detach",
    Role.NUMBER: r"item|tolist|__float__",
    Role.EXPOSE: r"numpy|__array__|__dlpack__|to_dlpack",
    Role.REQUIRE_GRAD: r"requires_grad_",
    Role.UNSAFE_VIEW: r"unsafe_(chunk|split\w*)",
    Role.UNVERSIONED_WRITE: r"apply_|map2?_|_fused_\w+_|broadcast_buffers",
    Role.WRITE: r"\w*[^_]_(\.\w+)?|__setitem__|__i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|[lr]shift)__",
    # Python functions that are called so often that it pays to know that they write only when asked to.
    Role.PURE: r"pow|__r?pow__|__r(sub|div|truediv)__|\w+_loss|cross_entropy|\w*softmax|(layer|group|rms)_norm|"
    r"multi_head_attention_forward|einsum|split|unflatten",
}
_BY_ATTRIBUTE = {
    ("__get__", "data"): Role.DATA,
    ("__set__", "data"): Role.SET_DATA,
    ("__get__", "grad"): Role.GRAD,
    **{("__get__", view): Role.PURE for view in ("T", "H", "mT", "mH", "real", "imag")},
}
_TORCH_OWN = ("torch.nn.functional", "torch.functional", "torch._tensor")
_BUILT_IN = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


class Roles(dict[Any, Role]):
    def __missing__(self, func: Any) -> Role:
        role = _classify(func)
        if str(getattr(func, "__module__", None) or "torch").startswith("torch") and not hasattr(func, "graph"):
            self[func] = role  # other callables may be made afresh for each call, and may hold tensors
        return role


def _classify(func: Any) -> Role:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        return _BY_ATTRIBUTE.get((name, getattr(func.__self__, "__name__", "")), Role.QUIET)
    for role, pattern in _BY_NAME.items():
        if re.fullmatch(pattern, name.partition(".")[0]):
            if role is Role.PURE and not str(getattr(func, "__module__", None) or "torch._tensor").startswith(
                _TORCH_OWN
            ):
                break
            return Role.PURE if role is Role.NORM and isinstance(func, _BUILT_IN) else role
    return Role.PURE if isinstance(func, _BUILT_IN) else Role.UNKNOWN
