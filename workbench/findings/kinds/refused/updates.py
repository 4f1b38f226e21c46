"""Puts an update or an initialisation of a leaf under no_grad, together with the others of its kind."""

import ast
from collections.abc import Iterator

from workbench.findings.context import Context
from workbench.findings.kinds.refused.find import Refused
from workbench.findings.repair import Repair
from workbench.findings.words import quoted, quoted_or
from workbench.source import blocks, usage, variables
from workbench.source.code import Function
from workbench.source.program import SourceLocation
from workbench.source.torch_calls import runs_backward, trains

_EFFECT = "Autograd does not record the write, which is right for an update or an initialisation."


def under_no_grad(context: Context, finding: Refused) -> Iterator[Repair]:
    write = context.program.location(finding.writes[0].site)
    if write is None or isinstance(write.statement, ast.Return):
        return
    if finding.refusal.value_has_graph and context.trace.backwards["differentiable"].any():
        return  # the update is meant to be differentiated, as in meta-learning
    code, torch = write.code, context.torch_in(write.code)
    is_update = _UpdateTest(context, finding, write)
    if not is_update(write.statement):
        return
    effect = _EFFECT
    if finding.refusal.value_has_graph:
        effect += " No gradient flows back through the values that are written."

    statement = write.statement
    while isinstance(parent := code.parent[statement], (ast.For, ast.If)) and is_update(parent):
        statement = parent
    block = code.block(statement)
    following = block[block.index(statement) :]
    updates = following[: max(index for index, each in enumerate(following) if is_update(each)) + 1]
    others = [each for each in updates if not is_update(each)]
    if others and _only_edits(context, finding, write):
        decorator = blocks.insert_above_definition(code, write.scope, f"@{torch.name}.no_grad()")
        yield Repair(
            f"Run {quoted(getattr(write.scope, 'name', ''))} under no_grad.", effect, [decorator, *torch.replacements]
        )
        return
    if first_in_the_way := next((each for each in others if _may_need_its_graph(write, updates[-1], each)), None):
        updates = updates[: updates.index(first_in_the_way)]
        updates = updates[: max(index for index, each in enumerate(updates) if is_update(each)) + 1]
    wrapped = context.under_no_grad(code, updates)
    yield Repair(f"Write to {quoted_or(finding.name, 'the tensor')} under no_grad.", effect, wrapped)


class _UpdateTest:
    """Tells the statements that write to a tensor in place from those that compute one."""

    def __init__(self, context: Context, finding: Refused, write: SourceLocation) -> None:
        self._write = write
        self._imports = context.program.imports(write.code)
        loop_variables = [node.target for node in ast.walk(write.scope) if isinstance(node, ast.For)]
        self._leaves = {*finding.refusal.leaves, *variables.binds(*loop_variables)}

    def __call__(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.For() | ast.If():
                return all(map(self, [*statement.body, *statement.orelse]))
            case ast.Assign(targets=[ast.Attribute(attr="grad" | "data") | ast.Subscript()]):
                return statement is self._write.statement or not self._is_a_log(statement.targets[0])
            case ast.AugAssign(target=target):
                return statement is self._write.statement or not self._is_a_log(target)
        return isinstance(statement, ast.Expr) and variables.called(statement.value).endswith("_")

    def _is_a_log(self, target: ast.expr) -> bool:
        """`total += loss` and `history[step] = loss` write to a plain variable that was not seen to hold a leaf."""
        own_target = variables.written(self._write.statement, self._imports)
        path = usage.path_of(target)
        return (
            "." not in path and path not in self._leaves and path != (usage.path_of(own_target) if own_target else "")
        )


def _may_need_its_graph(write: SourceLocation, last: ast.stmt, statement: ast.stmt) -> bool:
    results_are_used = any(usage.is_read_after(write.code, last, path) for path in usage.defines(statement))
    is_simple = isinstance(statement, ast.Assign) or variables.called(getattr(statement, "value", statement)) == "print"
    return results_are_used or not is_simple or runs_backward(statement) or bool(variables.calls(statement, "grad"))


def _only_edits(context: Context, finding: Refused, write: SourceLocation) -> bool:
    """Return whether the write is in a function that trains nothing, and whose result the caller throws away."""
    callers = context.program.locations(finding.refusal.site)[:-1]
    if not isinstance(write.scope, Function) or not callers or callers[-1].depth != write.depth - 1:
        return False
    caller = callers[-1]
    has_run_a_backward = any(
        context.program.runs_in(site, write.scope) for site in context.trace.backwards["site"].tolist()
    )
    keeps_results = any(
        isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store) for part in ast.walk(write.scope)
    )
    needs_graphs = has_run_a_backward or trains(write.scope) or variables.calls(write.scope, "grad")
    return isinstance(caller.code.parent[caller.node], ast.Expr) and not needs_graphs and not keeps_results
