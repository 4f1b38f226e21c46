"""Repairs that let a write which is part of the forward pass go to a tensor that may be changed."""

import ast
from collections.abc import Iterator

from workbench.findings.context import Context
from workbench.findings.kinds.refused.find import Refused
from workbench.findings.repair import Repair
from workbench.findings.shared.in_place import readers
from workbench.findings.shared.in_place.flag import without_inplace_flag
from workbench.findings.words import named, quoted, quoted_or
from workbench.source import blocks, rewrite, usage, variables
from workbench.source.assignments import unpacks
from workbench.source.program import SourceLocation

_THROUGH_THE_COPY = "Gradients flow through the copy. The tensor that it came from keeps its values."


def without_flag(context: Context, finding: Refused) -> Iterator[Repair]:
    title = f"Make a new tensor instead of changing {quoted_or(finding.name, 'this one')}."
    effect = "Gradients flow through the new tensor. The old one keeps its values."
    yield Repair(title, effect, without_inplace_flag(context, finding.writes[0].site))


def plain_buffer(context: Context, finding: Refused) -> Iterator[Repair]:
    """A tensor that is filled with results gets its graph from them, and need not require a gradient itself."""
    if finding.definition is None or not finding.refusal.value_has_graph:
        return
    code, statement = finding.definition
    if any(_gradient_is_wanted(context, name) for name in variables.binds(statement)):
        return
    for call in (part for part in ast.walk(statement) if isinstance(part, ast.Call)):
        flag = variables.keyword(call, "requires_grad")
        if flag and variables.is_true(flag.value) and context.program.imports(code).is_from_torch(call.func):
            yield Repair(
                f"Create {quoted_or(finding.name, 'the tensor')} without requires_grad.",
                "Gradients flow through the values that are written into it.",
                [rewrite.remove_argument(code, call, flag)],
            )


def _gradient_is_wanted(context: Context, name: str) -> bool:
    """Return whether the source reads a variable's gradient, or hands the variable to `autograd.grad` or an optimizer."""
    for code in context.program.codes():
        full_name = context.program.imports(code).full_name
        for node in code.nodes:
            if isinstance(node, ast.Attribute) and node.attr == "grad" and usage.path_of(node.value) == name:
                return True
            if isinstance(node, ast.Call) and full_name(node.func).startswith("torch.optim."):
                asked_for = variables.reads(node)
            elif isinstance(node, ast.Call) and full_name(node.func) == "torch.autograd.grad":
                asked_for = variables.reads(*node.args[1:2], *(k for k in node.keywords if k.arg == "inputs"))
            else:
                continue
            if name in asked_for:
                return True
    return False


def _target_of(context: Context, write: SourceLocation, node: ast.AST) -> str:
    """Return the variable that a statement or call writes to or into, or ''."""
    target = variables.written(node, context.program.imports(write.code))
    while isinstance(target, ast.Subscript):
        target = target.value
    return target.id if isinstance(target, ast.Name) else ""


def _last_assignment(write: SourceLocation, name: str) -> ast.stmt | None:
    above = reversed(usage.statements_before(write.code, write.statement))
    return next((statement for statement in above if name in variables.binds(statement)), None)


def _wholes(finding: Refused, write: SourceLocation, name: str) -> set[str]:
    """Return the variables that the target was taken from, and that share its memory."""
    sources = [loop.iter for loop in readers.loops_over(write, name)]
    if given := readers.last_value_given_to(write, ast.Name(name)):
        sources.append(given)
    return variables.reads(*sources) & set(finding.names) - {name}


def clone_before_write(context: Context, finding: Refused) -> Iterator[Repair]:
    """Write to a copy, unless the write is meant for the tensor that the target is a view of."""
    write = context.program.location(finding.writes[0].site)
    name = _target_of(context, write, write.node) if write else ""
    if write is None or not name or any(readers.is_read_later(write, whole) for whole in _wholes(finding, write, name)):
        return
    result_is_used = isinstance(write.node, ast.Call) and not isinstance(write.code.parent[write.node], ast.Expr)
    if not (result_is_used or readers.is_read_later(write, name)):
        return
    if finding.is_leaf and readers.loops_over(write, name):
        return  # a loop over the weights is there to change them
    if finding.is_leaf and isinstance(write.scope, ast.Module) and _gradient_is_wanted(context, name):
        return  # the variable would then name the copy, which gets no gradient of its own
    names = [name, *_other_pieces_written(context, finding, write, name)]
    copying = blocks.insert_before(write.code, write.statement, [f"{each} = {each}.clone()" for each in names])
    yield Repair(f"Write to a copy of {named(names)}.", _THROUGH_THE_COPY, [copying])


def _other_pieces_written(context: Context, finding: Refused, write: SourceLocation, name: str) -> list[str]:
    """Return the other pieces of the same `chunk` or `split` that are written to further down, and would be refused next."""
    making = _last_assignment(write, name)
    if making is None or not unpacks(making):
        return []
    written = []
    for node in (part for each in usage.statements_after(write.code, write.statement) for part in ast.walk(each)):
        writes_by_call = variables.called(node).endswith("_") or variables.keyword(node, "inplace")
        writes_an_item = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        if writes_by_call or writes_an_item or isinstance(node, ast.AugAssign):
            written.append(_target_of(context, write, node))
    pieces = variables.binds(making) & set(finding.names) - {name}
    return [each for each in dict.fromkeys(written) if each in pieces]


def clone_the_whole(context: Context, finding: Refused) -> Iterator[Repair]:
    """The write is meant for the leaf that the target is a part of, so copy that where it gets its name."""
    write = context.program.location(finding.writes[0].site)
    name = _target_of(context, write, write.node) if write else ""
    if write is None or not name or finding.refusal.reason != "leaf_view":
        return
    for whole in _wholes(finding, write, name):
        giver = _last_assignment(write, whole)
        if isinstance(giver, ast.Assign) and not unpacks(giver) and not _gradient_is_wanted(context, whole):
            copying = rewrite.append(write.code, giver.value, ".clone()")
            yield Repair(f"Write to a copy of {quoted(whole)}.", _THROUGH_THE_COPY, copying)
