"""Asks the source where a written variable came from, and who reads it afterwards."""

import ast

from workbench.source import usage, variables
from workbench.source.assignments import assignments
from workbench.source.code import Function, start_of
from workbench.source.program import SourceLocation

_SHARES_MEMORY = {"view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute", "t", "detach",
                  "contiguous", "to", "float", "cpu", "cuda", "expand", "narrow", "unbind", "chunk", "split"}  # fmt: skip


def values_given_to(write: SourceLocation, target: ast.expr) -> list[ast.expr]:
    """Return what the statements above a write have assigned to its target."""
    return [
        assignment.value
        for statement in write.code.statements_in(write.scope)
        if isinstance(statement, (ast.Assign, ast.AnnAssign)) and start_of(statement) < start_of(write.statement)
        for assignment in assignments(statement)
        if ast.unparse(assignment.target) == ast.unparse(target)
    ]


def holds_own_tensor(write: SourceLocation, target: ast.expr) -> bool:
    """Return whether a variable was last given the result of a computation, rather than part of some other tensor."""
    values = values_given_to(write, target)
    if not isinstance(target, ast.Name) or not values:
        return False
    value = values[-1]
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
    if not isinstance(write.scope, Function) or not isinstance(target, ast.Name) or values_given_to(write, target):
        return False
    return any(isinstance(part, ast.arg) and part.arg == target.id for part in ast.walk(write.scope.args))


def loops_over(write: SourceLocation, name: str) -> list[ast.For]:
    """Return the loops around a write whose variable has this name."""
    return [loop for loop in write.loops if isinstance(loop, ast.For) and name in variables.binds(loop.target)]


def is_read_later(write: SourceLocation, name: str) -> bool:
    return usage.is_read_after(write.code, write.statement, name)
