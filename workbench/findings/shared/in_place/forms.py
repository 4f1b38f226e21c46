"""Writes the form of an in-place operation that makes a new tensor: `x + y` for `x += y`, `x.exp()` for `x.exp_()`."""

import ast
import re

from workbench.source import rewrite
from workbench.source.code import Code
from workbench.source.operators import SYMBOLS
from workbench.source.program import SourceLocation

_HAS_PLAIN_FORM = re.compile(
    r"(add|sub|mul|div|pow|neg|abs|exp|log|sqrt|tanh|sigmoid|relu|clamp(_m..)?|clip|masked_fill|masked_scatter|scatter|"
    r"scatter_add|index_(add|fill|copy|put)|(un)?squeeze|transpose|t|lerp|addc(mul|div)|addmm|tri[lu]|nan_to_num|cumsum)_"
)


def out_of_place_form(write: SourceLocation) -> str | None:
    code, statement, call = write.code, write.statement, write.node
    if isinstance(statement, ast.AugAssign):
        return f"{code.text(statement.target)} {SYMBOLS[type(statement.op)]} {_right_operand(code, statement)}"
    if (
        isinstance(call, ast.Call)
        and isinstance(call.func, ast.Attribute)
        and _HAS_PLAIN_FORM.fullmatch(call.func.attr)
    ):
        text, method = code.text(call), code.text(call.func)
        if text.startswith(method):
            return method.removesuffix("_") + text.removeprefix(method)
    return None


def _right_operand(code: Code, statement: ast.AugAssign) -> str:
    """Return the right side, in brackets if it needs them."""
    value = statement.value
    text = code.text(value)
    is_product = isinstance(value, ast.BinOp) and isinstance(value.op, (ast.Mult, ast.Div, ast.Pow, ast.MatMult))
    binds_tighter = is_product and isinstance(statement.op, (ast.Add, ast.Sub)) and "\n" not in text
    return text if rewrite.is_atom(code, value) or isinstance(value, ast.Constant) or binds_tighter else f"({text})"
