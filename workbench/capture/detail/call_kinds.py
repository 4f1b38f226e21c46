"""Sorts the functions that reach the mode by how much attention they need."""

import re
import types
from enum import Enum, auto
from typing import Any

from workbench.capture import compat


class CallKind(Enum):
    __hash__ = object.__hash__  # that of Enum is written in Python, and kinds are looked up for every call

    IGNORED = auto()  # makes no node and writes nothing
    GRAD = auto()  # reads `.grad`: ignored for a parameter, but it may warn for other tensors
    PURE = auto()  # writes only through `out=` or `inplace=`
    UNKNOWN = auto()  # Python or custom code, which may write to any argument
    FOREIGN = auto()  # not torch's own, and so possibly a wrapper that the program has put in the place of that
    WRITE = auto()
    UNVERSIONED_WRITE = auto()
    NORM = auto()  # may update running statistics
    DETACH = auto()
    DATA = auto()
    SET_DATA = auto()
    FLATTEN = auto()  # moves a recurrent layer's weights into one buffer for cuDNN
    TO_NUMBER = auto()  # turns a tensor into Python numbers
    SHARE_MEMORY = auto()  # shares memory with another library
    REQUIRE_GRAD = auto()
    UNSAFE_VIEW = auto()  # a view with a version counter of its own


_BY_NAME = {
    CallKind.IGNORED: r"size|dim|ndimension|numel|nelement|stride|storage_offset|element_size|data_ptr|get_device|is_\w+|"
    r"_is_a(ll|ny)_true|__bool__|"
    r"untyped_storage|__len__|__hash__|_is_view|_set_\w+|_record_function\w+|backward|grad|register_\w*hook|retain_grad",
    CallKind.NORM: r"batch_norm|instance_norm",
    CallKind.DETACH: r"detach",
    CallKind.FLATTEN: compat.FLATTEN_WEIGHTS,
    CallKind.TO_NUMBER: r"item|tolist|__float__",
    CallKind.SHARE_MEMORY: r"numpy|__array__|__dlpack__|to_dlpack",
    CallKind.REQUIRE_GRAD: r"requires_grad_",
    CallKind.UNSAFE_VIEW: r"unsafe_(chunk|split\w*)",
    CallKind.UNVERSIONED_WRITE: r"apply_|map2?_|_fused_\w+_|_amp_foreach_\w+_|broadcast_buffers",
    CallKind.WRITE: r"\w*[^_]_(\.\w+)?|__setitem__|__i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|[lr]shift)__",
    # Python functions that are called so often that it pays to know that they write only when asked to.
    CallKind.PURE: r"pow|__r?pow__|__r(sub|div|truediv)__|\w+_loss|cross_entropy|\w*softmax|(layer|group|rms)_norm|"
    r"multi_head_attention_forward|einsum|split|unflatten|broadcast_tensors|pad|interpolate|normalize|max_pool[123]d|"
    r"(leaky_)?relu6?|[cs]?elu|silu|mish|hard(tanh|swish|sigmoid)|dropout([123]d)?",
}
_BY_ATTRIBUTE = {
    ("__get__", "data"): CallKind.DATA,
    ("__set__", "data"): CallKind.SET_DATA,
    ("__get__", "grad"): CallKind.GRAD,
    **{("__get__", view): CallKind.PURE for view in ("T", "H", "mT", "mH", "real", "imag")},
}
_TORCH_OWN = ("torch.nn.functional", "torch.functional", "torch._tensor")
_BUILT_IN = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


class CallKinds(dict[Any, CallKind]):
    """Gives the kind of any function, and remembers it for torch's own."""

    def __missing__(self, func: Any) -> CallKind:
        if _is_foreign(func):
            return CallKind.FOREIGN
        kind = classify(func)
        module = str(getattr(func, "__module__", None) or "torch")
        if module.startswith("torch") and not hasattr(func, "graph"):
            self[func] = kind  # other callables may be made afresh for each call, and may hold tensors
        return kind


def is_ignored(name: str) -> bool:
    """Return whether torch's function of this name makes no node and writes nothing."""
    return re.fullmatch(_BY_NAME[CallKind.IGNORED], name) is not None


def _is_foreign(func: Any) -> bool:
    """A wrapper may have the name and the module of what it wraps, so only its code tells."""
    if type(func) is types.FunctionType:
        return not func.__code__.co_filename.startswith(compat.TORCH_FOLDER)
    return not type(func).__module__.startswith(("builtins", "torch", "pybind11"))


def classify(func: Any) -> CallKind:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(func.__self__, "__name__", "")
        return _BY_ATTRIBUTE.get((name, attribute), CallKind.IGNORED)
    is_built_in = isinstance(func, _BUILT_IN)
    kind = _kind_by_name(name.partition(".")[0])
    if kind is None or (kind is CallKind.PURE and not _is_torch_own(func)):
        return CallKind.PURE if is_built_in else CallKind.UNKNOWN
    if kind is CallKind.NORM and is_built_in:
        return CallKind.PURE
    return kind


def _kind_by_name(name: str) -> CallKind | None:
    for kind, pattern in _BY_NAME.items():
        if re.fullmatch(pattern, name):
            return kind
    return None


def _is_torch_own(func: Any) -> bool:
    module = getattr(func, "__module__", None)
    return not module or str(module).startswith(_TORCH_OWN)
