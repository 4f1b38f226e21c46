"""Finds the expressions by which the user's code knows its tensors, without running any of that code."""

import ctypes
import inspect
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from workbench.capture.program.contents import SCALARS, Step, closure_of, members_of, parts_of
from workbench.trace.records import IN_CLOSURE, Holder

_MAX_OBJECTS = 20_000
_MAX_STEPS = 7
_MAX_OBJECTS_NEAR_VARIABLE = 500
_MAX_STEPS_TO_OPTIMIZER = 4
_SHELL_NAMES = {"In", "Out", "exit", "quit", "get_ipython"}


class Scope(NamedTuple):
    depth: int
    """The frame's depth in its stack, or -1 for globals."""
    variables: Mapping[str, Any]


class NamedTensor(NamedTuple):
    holder: Holder
    tensor: Tensor


class NamedModule(NamedTuple):
    holder: Holder
    module: nn.Module


def local_values(frame: FrameType) -> Mapping[str, Any]:
    """Return a frame's variables.

    Before Python 3.13, reading them leaves a copy on the frame, which would keep tensors alive. That is emptied again.
    """
    values = frame.f_locals
    code = frame.f_code
    if values is frame.f_globals or not code.co_flags & inspect.CO_OPTIMIZED or sys.version_info >= (3, 13):
        return values
    copy = dict(values)
    program_holds_locals = sys.getrefcount(values) > 3  # the frame's reference, ours and the argument
    tracer = sys.gettrace()
    tracer_is_ours = type(getattr(tracer, "__self__", None)).__name__ == "LineTracer"
    if program_holds_locals or (tracer is not None and not tracer_is_ours):
        return copy
    if tracer_is_ours or sys.getprofile() is not None:
        # Or Python would fill the copy again before its next call of that function, and after one that is under way, would
        # take the emptied copy for the frame's variables.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):  # what `exec` has added must stay
        values.pop(name, None)
    return copy


class HeldOptimizer(NamedTuple):
    holder: Holder
    optimizer: Optimizer


class Names:
    """Every tensor, module and optimizer that can be reached from some scopes. Do not keep one: it holds the tensors."""

    def __init__(self, scopes: Iterable[Scope], max_objects: int = _MAX_OBJECTS) -> None:
        self.tensors: list[NamedTensor] = []
        self.modules: list[NamedModule] = []
        self.optimizers: list[HeldOptimizer] = []
        self.complete = True
        """False if some scope had more than `max_objects` objects."""
        self._seen: set[int] = set()
        for scope in scopes:
            self._search(scope, max_objects)

    def _search(self, scope: Scope, max_objects: int) -> None:
        """Search the variables breadth first, so that the shortest names come first."""
        queue: deque[tuple[str, tuple[Step, ...], int, Any, int]] = deque()
        queue.extend((name, (), scope.depth, value, 0) for name, value in _users_variables(scope))
        for _ in range(max_objects):
            if not queue:
                return
            root, steps, depth, value, distance = queue.popleft()
            kind = type(value)
            if issubclass(kind, Tensor):
                self.tensors.append(NamedTensor(Holder(root, steps, depth), value))
                continue
            if kind in SCALARS or id(value) in self._seen or distance >= _MAX_STEPS:
                continue
            if not issubclass(kind, tuple):  # a record that a loop variable holds is also named within its container
                self._seen.add(id(value))
            if issubclass(kind, Optimizer):
                self.optimizers.append(HeldOptimizer(Holder(root, steps, depth), value))
                continue
            if issubclass(kind, nn.Module):  # a model's own tensors come before whatever else is waiting
                self.modules.append(NamedModule(Holder(root, steps, depth), value))
                members = [(root, (*steps, step), depth, part, distance) for step, part in members_of(value)]
                queue.extendleft(reversed(members))
            queue.extend((root, (*steps, step), depth, part, distance + 1) for step, part in parts_of(value))
            for name, part in closure_of(value, scope.variables):
                queue.append((name, (), IN_CLOSURE, part, distance + 1))
        self.complete &= not queue


def optimizers_in(scope: Scope) -> Iterator[HeldOptimizer]:
    """Yield the optimizers near each variable, under every name that they have.

    `Names` gives an object one name only, but a repair has to recognise the one that the user's own line uses.
    """
    for root, value in _users_variables(scope):
        queue: deque[tuple[tuple[Step, ...], Any]] = deque([((), value)])
        for _ in range(_MAX_OBJECTS_NEAR_VARIABLE):
            if not queue:
                break
            steps, value = queue.popleft()
            if issubclass(type(value), Optimizer):
                yield HeldOptimizer(Holder(root, steps, scope.depth), value)
            elif not issubclass(type(value), Tensor) and len(steps) < _MAX_STEPS_TO_OPTIMIZER:
                members = members_of(value) if issubclass(type(value), nn.Module) else ()
                queue.extend(((*steps, step), part) for step, part in (*parts_of(value), *members))


def _users_variables(scope: Scope) -> Iterator[tuple[str, Any]]:
    for name, value in list(scope.variables.items()):
        if type(name) is str and name.isidentifier() and not name.startswith("_") and name not in _SHELL_NAMES:
            yield name, value
