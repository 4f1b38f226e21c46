"""Finds torch's own function where the program has put a wrapper in its place.

Torch looks up by name which function it hands to a mode. After `F.dropout = my_dropout` the mode is therefore given
`my_dropout`, although that is running already and has just called the real one. To call it would run it twice.
"""

from functools import partialmethod
from types import FrameType, FunctionType
from typing import Any

from torch import Tensor

from workbench.capture import compat
from workbench.capture.program.names import local_values


def torchs_own(given: Any, frame: FrameType) -> Any:
    """Return the function that has deferred to the mode from this frame. That is the given one, unless it is a wrapper."""
    if frame.f_code.co_name != "handle_torch_function" or frame.f_back is None:
        return _built_in_method_behind(given)
    deferring = frame.f_back
    code = deferring.f_code
    if not code.co_filename.startswith(compat.TORCH_FOLDER) or code.co_freevars:
        return given
    # `max_pool2d` and the like do their work in a function whose name has an underscore before it.
    names = (code.co_name, code.co_name.removeprefix("_"))
    stands_in = any(given is deferring.f_globals.get(name) or _gives(vars(Tensor).get(name), given) for name in names)
    return _function_of(deferring) if stands_in else given


def _built_in_method_behind(given: Any) -> Any:
    for name, member in vars(Tensor).copy().items():
        if _gives(member, given):
            return getattr(compat.TensorBase, name, given)
    return given


def _gives(member: object, function: object) -> bool:
    """Return whether a member of a class gives this function when it is looked up. A `partialmethod` makes one each time."""
    if type(member) is partialmethod:
        return any(value is member for value in getattr(function, "__dict__", {}).values())
    return member is function or getattr(member, "__wrapped__", None) is function  # a wire may lie on the wrapper


def _function_of(frame: FrameType) -> FunctionType:
    """Make a running function anew, since only the wrapper may still refer to it. Its defaults are this call's values."""
    code = frame.f_code
    values = local_values(frame)
    positional = code.co_varnames[: code.co_argcount]
    keywords = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    function = FunctionType(code, frame.f_globals, argdefs=tuple(map(values.get, positional)))
    function.__kwdefaults__ = {name: values.get(name) for name in keywords}
    return function
