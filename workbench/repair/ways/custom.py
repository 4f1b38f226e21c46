"""Repairs inside a custom autograd function."""

import ast
from collections.abc import Iterator

from workbench.repair import splices
from workbench.repair.context import Context
from workbench.repair.edits import Repair
from workbench.repair.operands import NO_TENSOR, is_single, refers_to, related_words
from workbench.syntax import variables
from workbench.syntax.code import Code, Function, Spot
from workbench.trace.records import Conflict


def save_for_backward(context: Context) -> Iterator[Repair]:
    """A copy through `save_for_backward`, so that PyTorch checks it from then on."""
    conflict, spot = context.fault.conflicts[0], context.saving_spots()[0][0]
    found = ctx_assignments(context, conflict) if spot and conflict.route == "ctx" else []
    methods = list(_forward_of(context, conflict))
    if len(found) != 1 or any(variables.calls(method, "save_for_backward") for _, method in methods):
        return
    code, statement, value = found[0]
    if not isinstance(statement, ast.Assign) or not isinstance(target := statement.targets[0], ast.Attribute):
        return
    uses = [
        part
        for _, method in methods
        for part in ast.walk(method)
        if isinstance(part, ast.Attribute) and part.attr == target.attr and isinstance(part.ctx, ast.Load)
    ]
    if all(getattr(code.scope(use), "name", "") == "backward" for use in uses) and splices.is_atom(code, value):
        saving = splices.swap(
            code, statement, f"{code.text(target.value)}.save_for_backward({code.text(value)}.clone())"
        )
        reading = (splices.swap(code, use, f"{code.text(use.value)}.saved_tensors[0]") for use in uses)
        yield Repair("save_for_backward", context.subject, (saving, *reading))


def custom_saves(context: Context, spot: Spot, conflict: Conflict) -> list[tuple[Code, ast.expr]]:
    """A custom function's result is cloned at the call. What else it saves is cloned where it saves it."""
    for code, method in _forward_of(context, conflict):
        returned = {ast.unparse(part.value) for part in ast.walk(method) if isinstance(part, ast.Return) and part.value}
        for call in variables.calls(method, "save_for_backward"):
            named = [arg for arg in call.args if refers_to(arg, related_words(context, spot))]
            if context.fault.cause == "backward":
                return []
            if not named and returned & set(map(ast.unparse, call.args)) and context.fault.cause == "forward":
                return [(spot.code, spot.node)]
            return [(code, arg) for arg in named or call.args if not isinstance(arg, NO_TENSOR)]
    is_compiled = context.run.trace.operation_of(conflict.node).startswith("CompiledFunction")
    return [(spot.code, spot.node)] if is_compiled and context.fault.cause == "forward" and is_single(spot) else []


def ctx_assignments(context: Context, conflict: Conflict) -> list[tuple[Code, ast.stmt, ast.expr]]:
    return [
        (code, statement, storing.value)
        for code, method in _forward_of(context, conflict)
        for statement in code.in_scope(method)
        for storing in variables.storings(statement)
        if isinstance(storing.target, ast.Attribute) and storing.target.attr == conflict.slot.removeprefix("ctx.")
    ]


def _forward_of(context: Context, conflict: Conflict) -> Iterator[tuple[Code, Function]]:
    name = context.run.trace.operation_of(conflict.node).removesuffix("Backward")
    for code in context.program.codes():
        for node in code.nodes:
            if isinstance(node, ast.ClassDef) and node.name == name:
                yield from ((code, method) for method in node.body if isinstance(method, Function))
                return
