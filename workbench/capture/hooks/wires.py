"""Lays a *wire* on each method of a tensor, on each function of `torch` and its main modules, and on calling a module.

A wire is a descriptor. It tells that its attribute is being looked up, and hands out the original. So the call itself has no
frame of ours, and a function keeps its identity. `tripwires` says what this is for.
"""

import importlib
import operator
import re
from collections.abc import Callable, Iterator
from functools import cache, partial, partialmethod
from itertools import count
from sys import _getframe
from types import BuiltinFunctionType, FrameType, FunctionType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from workbench.capture import compat
from workbench.capture.detail.call_kinds import is_ignored
from workbench.capture.hooks.patch import Function, Patch, StandIn

_OPERATORS = re.compile(
    r"__([ir]?(add|sub|mul|truediv|floordiv|mod|pow|matmul|and|or|xor)|[lg][te]|neg|setitem|array|dlpack|float)__"
)
"""`__getitem__` has no wire, because Python would take tensors for sequences from then on."""
_FUNCTION_TYPES = (BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType, partialmethod)
_GRAD_MODES = ("no_grad", "enable_grad", "set_grad_enabled", "inference_mode")
_OTHER_METHODS = ((torch.nn.Module, "__call__"), (torch.autograd.graph.saved_tensors_hooks, "__enter__"))
_MODULES = (torch, torch.nn.functional, torch.linalg, torch.special, torch.fft, *compat.INNER_FUNCTIONS)

_numbers = count()

OnLookup = Callable[[int], Function | None]
"""Is told of a lookup that is not a plain one, two frames below it. It may return a function through which to make the call."""


class _Wire:
    """A lookup's key is the address of its instruction, which is even, plus 1 if gradients are on, plus a number for the wire.

    Each `__get__` works that out by itself, since a call to do so would double the cost of every lookup.
    """

    def __init__(self, wires: "Wires", original: Any) -> None:
        self._wires = wires
        self._plain = wires.plain
        self._on_lookup = wires.on_lookup
        self._original: Any = original
        self._number = next(_numbers) << 48


class _MethodWire(_Wire, StandIn):
    @compat.not_interrupted_on_entry  # torch looks its methods up on the class, and drops any error in that
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self._original
        method = self._original.__get__(instance)
        if self._wires.are_muted:
            return method
        try:
            frame = _getframe(1)
        except ValueError:  # a thread of the engine, with no Python above it
            return method
        key = id(frame.f_code) + frame.f_lasti + is_grad_enabled() + self._number
        if key in self._plain or (call := self._on_lookup(key)) is None:
            return method
        return partial(call, method)


class _PropertyWire(_Wire):
    """A property does its work in the lookup itself."""

    @compat.not_interrupted_on_entry
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self._original
        call = self._on_lookup(self._key_of(_getframe().f_back)) or operator.call
        return call(self._original.__get__, instance)

    def __set__(self, instance: object, value: object) -> None:
        call = self._on_lookup(self._key_of(_getframe().f_back)) or operator.call
        call(self._original.__set__, instance, value)

    def _key_of(self, frame: FrameType | None) -> int:
        return id(frame.f_code) + frame.f_lasti + is_grad_enabled() + self._number if frame else 0


class _FunctionWire(_Wire):
    """Stands on the class of a module, where it comes before the module's own namespace. Its original is a name in that."""

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self
        try:
            function = module.__dict__[self._original]
        except KeyError:
            function = module.__getattr__(self._original)
        try:
            frame = _getframe(1)
        except ValueError:
            return function
        key = id(frame.f_code) + frame.f_lasti + is_grad_enabled() + self._number
        if key in self._plain or (call := self._on_lookup(key)) is None:
            return function
        return partial(call, function)

    def __set__(self, module: object, value: object) -> None:
        module.__dict__[self._original] = value

    def __delete__(self, module: object) -> None:
        del module.__dict__[self._original]


class _WiredModule(ModuleType):
    def __reduce__(self) -> tuple[Any, ...]:
        """Let `cloudpickle` and `dill` pickle this as they do a plain module."""
        return importlib.import_module, (self.__name__,)


class Wires:
    def __init__(self, on_lookup: OnLookup) -> None:
        self.on_lookup = on_lookup
        self.plain: dict[int, None] = {}
        """The keys of the lookups that nobody needs to be told of."""
        self.are_muted = False
        """Is set while one of torch's optimizers makes its many calls, none of which matters."""
        self._patches: list[Patch] = []
        self._members: list[object] = []
        """What the wired classes held once the wires were laid."""

    @property
    def are_laid(self) -> bool:
        return bool(self._patches)

    def lay(self) -> None:
        """Lay the wires, or lay them again on the methods that the program has replaced."""
        if self.are_laid and self._members == _members_of_classes():
            return
        if not self.are_laid:
            self._add(Patch(Tensor, "data", partial(_PropertyWire, self)))
        for owner, name in [*((Tensor, name) for name in _methods_of_tensor()), *_OTHER_METHODS]:
            if type(_member(owner, name)) in _FUNCTION_TYPES:
                self._add(Patch(owner, name, partial(_MethodWire, self)))
        self._members = _members_of_classes()
        for module in _MODULES:
            if not isinstance(module, _WiredModule):
                wires = {name: _FunctionWire(self, name) for name in _functions_of(module)}
                module.__class__ = type(type(module).__name__, (_WiredModule, type(module)), wires)

    def _add(self, patch: Patch) -> None:
        self._patches.append(patch)
        patch.apply()

    def remove(self) -> None:
        for patch in self._patches:
            patch.undo()
        for module in _MODULES:
            if isinstance(module, _WiredModule):
                module.__class__ = type(module).__bases__[-1]
        self._patches = []
        self._members = []


def _members_of_classes() -> list[object]:
    return [*vars(Tensor).values(), *(_member(owner, name) for owner, name in _OTHER_METHODS)]


def _member(owner: type, name: str) -> object:
    return vars(owner).get(name) or vars(compat.TensorBase).get(name)


def _methods_of_tensor() -> Iterator[str]:
    return filter(_matters, {**vars(compat.TensorBase), **vars(Tensor)})


def _functions_of(module: ModuleType) -> Iterator[str]:
    if module in compat.INNER_FUNCTIONS:  # only a late `inplace=True` gets to these by a way that has no wire
        names = dir(compat.INNER_FUNCTIONS[module])
        return (name for name in names if name.endswith("_") and not name.startswith("_"))
    members = vars(module).copy().items()
    names = [name for name, member in members if callable(member) and not issubclass(type(member), type)]
    return filter(_matters, [*names, *(_GRAD_MODES if module is torch else ())])


@cache
def _matters(name: str) -> bool:
    """Return whether a function of this name may compute, write or switch gradients off."""
    return bool(_OPERATORS.fullmatch(name)) if name.startswith("__") else not is_ignored(name)
