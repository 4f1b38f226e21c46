"""Asks the source where a written variable came from, and who reads it afterwards."""

import ast
from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

from workbench.source import usage, variables
from workbench.source.assignments import assignments
from workbench.source.code import Code, Function, Position, Scope, start_of
from workbench.source.program import SourceLocation
from workbench.source.remembering import remembered

_SHARES_MEMORY = {"view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute", "t", "detach",
                  "contiguous", "to", "float", "cpu", "cuda", "expand", "narrow", "unbind", "chunk", "split"}  # fmt: skip


class _Given(NamedTuple):
    start: Position
    value: ast.expr


def last_value_given_to(write: SourceLocation, target: ast.expr) -> ast.expr | None:
    """Return what the statements above a write have last assigned to its target."""
    given = _values_given(write.code).get((write.scope, ast.unparse(target)), [])
    count_above = bisect_left(given, start_of(write.statement), key=lambda each: each.start)
    return given[count_above - 1].value if count_above else None


@remembered
def _values_given(code: Code) -> dict[tuple[Scope, str], list[_Given]]:
    """Return in order the values that each function assigns to each target."""
    found = defaultdict(list)
    for statement in code.statements:
        if isinstance(statement, (ast.Assign, ast.AnnAssign)):
            for target, value, _ in assignments(statement):
                found[code.scope(statement), ast.unparse(target)].append(_Given(start_of(statement), value))
    return found


def holds_own_tensor(write: SourceLocation, target: ast.expr) -> bool:
    """Return whether a variable was last given the result of a computation, rather than part of some other tensor."""
    value = last_value_given_to(write, target)
    if not isinstance(target, ast.Name) or value is None:
        return False
    if isinstance(value, ast.Attribute) and value.attr == "saved_tensors":
        return True
    while True:
        if isinstance(value, (ast.Attribute, ast.Subscript)):
            value = value.value
        elif isinstance(value, ast.Call) and variables.called(value) in _SHARES_MEMORY:
            value = value.func
        else:
            return isinstance(value, (ast.Call, ast.BinOp, ast.UnaryOp))


def is_argument(write: SourceLocation, target: ast.expr) -> bool:
    """Return whether a variable still holds what the function's caller passed."""
    if not isinstance(write.scope, Function) or not isinstance(target, ast.Name) or last_value_given_to(write, target):
        return False
    return any(isinstance(part, ast.arg) and part.arg == target.id for part in ast.walk(write.scope.args))


def loops_over(write: SourceLocation, name: str) -> list[ast.For]:
    """Return the loops around a write whose variable has this name."""
    return [loop for loop in write.loops if isinstance(loop, ast.For) and name in variables.binds(loop.target)]


def is_read_later(write: SourceLocation, name: str) -> bool:
    return usage.is_read_after(write.code, write.statement, name)
