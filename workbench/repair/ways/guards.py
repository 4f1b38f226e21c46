"""The usual guards against a derivative that is infinite at the edge of a function's domain."""

import ast
import re
from collections.abc import Iterator

from workbench.repair import splices
from workbench.repair.context import Context
from workbench.repair.edits import Repair
from workbench.syntax import variables
from workbench.trace.records import forward_name

_GUARDS = {
    r"Sqrt|Rsqrt|Pow|Log|Log2|Log10": ("sqrt|rsqrt|pow|log|log2|log10", ".clamp_min(1e-12)"),
    r"Acos|Asin|Atanh": ("a(rc)?(cos|sin|tanh)", ".clamp(-1 + 1e-6, 1 - 1e-6)"),
    r"Acosh": ("a(rc)?cosh", ".clamp_min(1 + 1e-6)"),
    r"Log1P": ("log1p", ".clamp_min(-1 + 1e-6)"),
    r"Exp": ("exp", ".clamp_max(80)"),
}


def guard(context: Context) -> Iterator[Repair]:
    fault = context.fault
    spot = fault.saved and context.spot(fault.saved.site)
    if not spot or not fault.saved or not fault.non_finite or not fault.non_finite.forward_was_finite:
        return
    operation = forward_name(context.run.trace.operation_of(fault.saved.time))
    for operations, (functions, suffix) in _GUARDS.items():
        if re.fullmatch(operations, operation) and (operand := _operand(spot.node, functions)):
            yield Repair("guard", spot.code.text(operand), tuple(splices.followed_by(spot.code, operand, suffix)))
    if operation == "Div" and isinstance(spot.node, ast.BinOp) and _is_never_negative(spot.node.right):
        denominator = spot.node.right
        yield Repair(
            "guard",
            spot.code.text(denominator),
            tuple(splices.followed_by(spot.code, denominator, ".clamp_min(1e-12)")),
        )


def _operand(node: ast.AST, functions: str) -> ast.expr | None:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow) and not isinstance(node.left, ast.Constant):
        return node.left
    if not isinstance(node, ast.Call) or not re.fullmatch(functions, variables.called(node)):
        return None
    if isinstance(node.func, ast.Attribute) and ast.unparse(node.func.value) != "torch":
        return node.func.value
    return node.args[0] if node.args else None


def _is_never_negative(node: ast.expr) -> bool:
    return variables.called(node) in ("norm", "vector_norm", "std", "var", "abs", "sqrt", "exp")
