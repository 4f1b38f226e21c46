"""Finds the expressions by which the user's code knows its tensors, without running any of that code."""

import ctypes
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from workbench.trace.records import Holder

_MOST_OBJECTS = 20_000
_MOST_STEPS = 7
_ITEMS_FROM_EACH_END = 200
_SHELL_NAMES = {"In", "Out", "exit", "quit", "get_ipython"}
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType, BaseException)
_SCALARS = {str, int, float, bool, bytes, type(None)}
_OPAQUE_PACKAGES = {"workbench", "IPython", "ipykernel", "matplotlib", "pandas", "logging", "_pytest", "ipywidgets"}

Scope = tuple[int, Mapping[str, Any]]
"""A frame's depth in its stack (-1 for globals), and its variables."""
Steps = tuple[tuple[str, str], ...]


def local_values(frame: FrameType) -> Mapping[str, Any]:
    """A frame's variables. Before Python 3.13 reading them leaves a copy on the frame, which would keep tensors alive."""
    values = frame.f_locals
    if values is frame.f_globals or not frame.f_code.co_flags & 1 or sys.version_info >= (3, 13):
        return values
    copy, tracer = dict(values), sys.gettrace()
    # More references than the frame's, ours and the argument mean that the program holds on to `locals()`.
    if sys.getrefcount(values) <= 3 and (
        tracer is None or type(getattr(tracer, "__self__", None)).__name__ == "LineWatch"
    ):
        if tracer:  # or the next traced line would fill the copy again
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):  # what `exec` has added must stay
            values.pop(name, None)
    return copy


class Names:
    """Every tensor that can be reached from some scopes. Do not keep one: it holds the tensors."""

    def __init__(self, scopes: Iterable[Scope]) -> None:
        self.tensors: list[tuple[Holder, Tensor]] = []
        self.optimizers: list[Optimizer] = []
        self._seen: set[int] = set()
        for depth, values in scopes:
            self._search(depth, values)

    def _search(self, depth: int, values: Mapping[str, Any]) -> None:
        queue: deque[tuple[str, Steps, Any, int]] = deque(
            (name, (), value, 0)
            for name, value in list(values.items())
            if type(name) is str and name.isidentifier() and not name.startswith("_") and name not in _SHELL_NAMES
        )
        for _ in range(_MOST_OBJECTS):
            if not queue:
                break
            root, steps, value, distance = queue.popleft()
            kind = type(value)
            if issubclass(kind, Tensor):
                self.tensors.append((Holder(root, steps, depth), value))
            elif kind not in _SCALARS and id(value) not in self._seen and distance < _MOST_STEPS:
                self._seen.add(id(value))
                if issubclass(kind, Optimizer):
                    self.optimizers.append(value)
                elif issubclass(kind, nn.Module):  # a model's own tensors come before whatever else is waiting
                    parts = [(root, (*steps, step), part, distance) for step, part in _module_parts(value)]
                    queue.extendleft(reversed(parts))
                    queue.extend((root, (*steps, step), part, distance + 1) for step, part in _attributes(value))
                else:
                    queue.extend((root, (*steps, step), part, distance + 1) for step, part in _parts(value))


def _module_parts(module: nn.Module) -> Iterator[tuple[tuple[str, str], Any]]:
    for registry in ("_parameters", "_buffers", "_modules"):
        for name, part in vars(module).get(registry, {}).items():
            yield (f".{name}", "module"), part


_MODULE_INTERNALS = frozenset(vars(nn.Module())) | {"_flat_weights", "_flat_weight_refs", "_all_weights"}


def _attributes(value: Any) -> Iterator[tuple[tuple[str, str], Any]]:
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return
    for name, part in list(attributes.items()):
        if type(part) not in _SCALARS and name not in _MODULE_INTERNALS:
            yield (f".{name}", "object"), part


def _parts(value: Any) -> Iterator[tuple[tuple[str, str], Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        for key, part in list(islice(dict.items(value), 2 * _ITEMS_FROM_EACH_END)):
            if type(key) in _SCALARS:
                yield (f"[{key!r}]", "dict"), part
    elif base := next((base for base in (list, tuple, deque) if issubclass(kind, base)), None):
        label = "window" if base is deque and _is_window(value) else base.__name__
        for index, part in _ends(base, value):
            if type(part) not in _SCALARS:
                yield (f"[{index}]", label), part
    elif not issubclass(kind, _OPAQUE) and str(kind.__module__).partition(".")[0] not in _OPAQUE_PACKAGES:
        yield from _attributes(value)


def _is_window(queue: deque[Any]) -> bool:
    """A queue that has stopped growing, or soon will. A large replay buffer is not one until it is full."""
    return queue.maxlen is not None and (queue.maxlen < 100 or len(queue) == queue.maxlen)


def _ends(base: Any, sequence: Any) -> list[tuple[int, Any]]:
    length = base.__len__(sequence)
    head = range(min(length, _ITEMS_FROM_EACH_END))
    tail = range(max(len(head), length - _ITEMS_FROM_EACH_END), length)
    return [(index, base.__getitem__(sequence, index)) for index in (*head, *tail)]
