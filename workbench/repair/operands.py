"""Finds a saved tensor among the operands of the user's expression."""

import ast

from workbench.repair.context import Context
from workbench.syntax import variables
from workbench.syntax.code import Function, Spot

NO_TENSOR = (ast.Constant, ast.Lambda, ast.JoinedStr, ast.Starred, ast.ListComp, ast.GeneratorExp, ast.Dict, ast.Slice)
_NAMESPACES = {"torch", "nn", "F", "functional", "self", "super"}
_DESCRIPTIONS = {"shape", "size", "dim", "device", "dtype", "len", "numel", "item", "ndim"}
_VIEWS = {"T", "mT", "t", "view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute", "expand",
          "expand_as", "detach", "to", "float", "long", "contiguous", "data", "narrow", "select", "unbind", "chunk",
          "split", "from_numpy", "as_tensor"}  # fmt: skip


def operands_of(node: ast.AST) -> list[ast.expr]:
    found: list[ast.expr] = []
    if isinstance(node, ast.BinOp):
        found = [node.left, node.right]
    elif isinstance(node, ast.AugAssign):
        found = [node.value]
    elif isinstance(node, ast.Subscript):
        found = [node.slice]
    elif isinstance(node, ast.Call):
        found = [*node.args, *(keyword.value for keyword in node.keywords if keyword.arg not in (None, "out"))]
        if isinstance(node.func, ast.Attribute) and variables.key(node.func.value) not in _NAMESPACES:
            is_method = not isinstance(node.func.value, (ast.Name, ast.Attribute)) or not node.args
            found = [node.func.value, *found] if is_method or variables.root(node.func) not in _NAMESPACES else found
    flat = [part for item in found for part in (item.elts if isinstance(item, (ast.Tuple, ast.List)) else [item])]
    return [
        part
        for part in flat
        if not isinstance(part, NO_TENSOR) and not isinstance(getattr(part, "operand", None), ast.Constant)
    ]


def refers_to(operand: ast.expr, words: set[str]) -> bool:
    return bool(_viewed(operand)) and _viewed(operand) in words


def related_words(context: Context, spot: Spot) -> set[str]:
    """The tensor's names, and the variables that stand for it or a view of it where it is saved."""
    words = set()
    for name in context.fault.names:
        try:
            words.add(variables.key(ast.parse(name, mode="eval").body))
        except SyntaxError:  # a module path such as `net.0.weight`
            words.add(name.rpartition(".")[2])
    spots = context.program.spots(context.run.trace.site_of(context.fault.conflicts[0].node))
    for caller, callee in zip([None, *spots], spots, strict=False):
        if caller and isinstance(caller.node, ast.Call) and isinstance(callee.scope, Function):
            parameters = [arg.arg for arg in callee.scope.args.args if arg.arg not in ("self", "ctx")]
            words |= {
                name for name, given in zip(parameters, caller.node.args, strict=False) if refers_to(given, words)
            }
        for statement in callee.code.in_scope(callee.scope):
            if isinstance(statement, ast.Assign):
                words |= {variables.key(s.target) for s in variables.storings(statement) if refers_to(s.value, words)}
    return words - {""}


def is_single(spot: Spot) -> bool:
    parent = spot.code.parent[spot.node]
    return not (isinstance(parent, ast.Assign) and isinstance(parent.targets[0], (ast.Tuple, ast.List)))


def _viewed(node: ast.AST) -> str:
    """The word for the tensor that an expression is, or is a view of; '' for a computation."""
    while True:
        word = variables.called(node) or getattr(node, "attr", "")
        if isinstance(node, ast.Subscript) and not isinstance(getattr(node.slice, "value", None), str):
            node = node.value
        elif isinstance(node, ast.Call) and word in ("from_numpy", "as_tensor") and node.args:
            node = node.args[0]
        elif word in _VIEWS and isinstance(inner := node.func if isinstance(node, ast.Call) else node, ast.Attribute):
            node = inner.value
        else:
            return "" if isinstance(node, ast.Call) or word in _DESCRIPTIONS else variables.key(node)
