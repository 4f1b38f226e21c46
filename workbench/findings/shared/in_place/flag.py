"""Removes `inplace=True`, from the call itself or from where the layer was built."""

import ast
from typing import NamedTuple

from workbench.findings.context import Context
from workbench.source import rewrite, variables
from workbench.source.assignments import assignments
from workbench.source.code import Code
from workbench.source.edits import Replacement
from workbench.source.program import SourceLocation
from workbench.source.remembering import remembered


class _Flag(NamedTuple):
    code: Code
    call: ast.Call
    argument: ast.AST


def without_inplace_flag(context: Context, site: int) -> list[Replacement]:
    """Return the edit for the write at a site, or nothing if it has no such flag or its result is thrown away."""
    write = context.program.location(site)
    if write is None or not isinstance(write.node, ast.Call) or isinstance(write.code.parent[write.node], ast.Expr):
        return []
    if argument := _keyword_flag(write.node):
        return [rewrite.remove_argument(write.code, write.node, argument)]
    layers = [frame.module for frame in context.trace.stack(site)[write.depth + 1 :] if frame.module]
    flags = _flags_of_layer(context, write, layers[-1]) if layers else []
    if variables.called(write.node) in _called_for_effect(write.code):
        return []  # another call of the layer throws its result away, and so relies on the flag
    return [rewrite.remove_argument(*flag) for flag in flags]


@remembered
def _called_for_effect(code: Code) -> set[str]:
    """Return the last words of the calls whose results are thrown away."""
    return {variables.called(statement.value) for statement in code.statements if isinstance(statement, ast.Expr)}


def _keyword_flag(call: ast.Call) -> ast.keyword | None:
    flag = variables.keyword(call, "inplace")
    is_off = flag is not None and isinstance(flag.value, ast.Constant) and not flag.value.value
    return None if is_off else flag


def _constructor_flag(call: ast.Call) -> ast.AST | None:
    """A layer also takes the flag by position, as in `nn.ReLU(True)`."""
    if variables.keyword(call, "inplace"):
        return _keyword_flag(call)
    return call.args[-1] if call.args and variables.is_true(call.args[-1]) else None


def _flags_of_layer(context: Context, write: SourceLocation, layer: str) -> list[_Flag]:
    """Return the flag of the layer that the write calls, or of all layers of its class if that cannot be told."""
    for code in (write.code, *context.program.codes()):
        constructors = variables.calls(code.tree, layer)
        flags = [_Flag(code, call, argument) for call in constructors if (argument := _constructor_flag(call))]
        if flags:
            return [flag for flag in flags if _is_stored_as(flag, variables.called(write.node))] or flags
    return []


def _is_stored_as(flag: _Flag, word: str) -> bool:
    statement = flag.code.statement(flag.call)
    return any(variables.last_word(assignment.target) == word for assignment in assignments(statement))
