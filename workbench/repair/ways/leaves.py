"""Repairs for a write to a leaf."""

import ast
from collections.abc import Iterator

from workbench.diagnose.refused import definition
from workbench.repair import splices
from workbench.repair.context import Context
from workbench.repair.edits import Repair
from workbench.syntax import variables
from workbench.syntax.code import Code, Spot


def under_no_grad(context: Context) -> Iterator[Repair]:
    """An update or an initialisation, together with its like next to it, and the loop if it does nothing else."""
    spot = context.spot(context.fault.writes[0].site)
    if spot is None or isinstance(spot.statement, ast.Return) or not _is_update(spot.statement):
        return
    code, statement = spot.code, spot.statement
    while isinstance(parent := code.parent[statement], (ast.For, ast.If)) and _is_update(parent):
        statement = parent
    block = code.block(statement)
    end = next((i for i in range(block.index(statement), len(block)) if not _is_update(block[i])), len(block))
    splice = splices.under(code, block[block.index(statement) : end], "with torch.no_grad():")
    yield Repair("no_grad", context.subject, (splice, *context.torch(code)))


def _is_update(statement: ast.stmt) -> bool:
    if isinstance(statement, (ast.For, ast.If)):
        return all(map(_is_update, [*statement.body, *statement.orelse]))
    if isinstance(statement, ast.Assign):
        return isinstance(statement.targets[0], (ast.Subscript, ast.Attribute))
    if isinstance(statement, ast.AugAssign):
        return not any(word in ast.unparse(statement.target) for word in ("loss", "total"))
    return isinstance(statement, ast.Expr) and variables.called(statement.value).endswith("_")


def plain_buffer(context: Context) -> Iterator[Repair]:
    """A tensor that is filled with results gets its graph from them, and need not require a gradient itself."""
    refusal = context.fault.refusal
    assert refusal is not None
    found = definition(context.program, refusal)
    if not found or not refusal.value_has_graph:
        return
    code, statement = found
    for call in variables.calls(
        statement, "zeros", "ones", "empty", "full", "eye", "zeros_like", "empty_like", "tensor"
    ):
        flag = variables.keyword(call, "requires_grad")
        if flag and variables.is_true(flag.value) and not _is_trained(context, code, statement):
            yield Repair("plain_buffer", context.subject, (splices.without_argument(code, call, flag),))


def _is_trained(context: Context, code: Code, statement: ast.stmt) -> bool:
    """Whether anything reads the variable's gradient, or hands it to an optimizer."""
    names = variables.binds(statement)
    for other in context.program.codes():
        for node in other.nodes:
            asks = isinstance(node, ast.Attribute) and node.attr == "grad" and variables.root(node) in names
            if asks or (
                isinstance(node, ast.Call) and "optim" in ast.unparse(node.func) and variables.reads(node) & names
            ):
                return True
    return False


def is_in_forward(context: Context, spot: Spot | None) -> bool:
    """Whether the leaf is an input that the forward pass computes with, rather than a weight that is being set."""
    refusal = context.fault.refusal
    assert refusal is not None
    if spot is None or "grad" in variables.keys_in(spot.statement):
        return False
    in_module = any(frame.function == "Module._call_impl" for frame in context.run.trace.stack(refusal.site))
    of_module = any(name.rpartition(".")[2].startswith(("weight", "bias")) for name in refusal.names)
    target = variables.written(spot.statement)
    return not of_module and (
        not _is_update(spot.statement) or (isinstance(target, ast.Name) and (in_module or refusal.value_has_graph))
    )
