"""Repairs that give backward a copy of its own, and leave the write and everyone who reads its result as they are."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from workbench.findings.context import Context
from workbench.findings.repair import SAME_GRADIENTS, Repair
from workbench.findings.shared.changes.custom_functions import Expression, kept_on_ctx, saved_by_function
from workbench.findings.shared.changes.finding import Changed
from workbench.findings.shared.changes.operands import NO_TENSOR, operands_of, refers_to, words_for_tensor
from workbench.findings.words import quoted_or
from workbench.source import blocks, rewrite, variables
from workbench.source.assignments import unpacks
from workbench.source.program import SourceLocation
from workbench.source.remembering import remembered
from workbench.trace.records import Conflict

_MOST_PLACES = 6
_RIGHT_SLOTS = {"other", "mat2", "vec", "tensor", "exponent", "batch2"}
_RESHAPING = re.compile("View|Unsafe|Reshape|Squeeze|Unsqueeze|Transpose|Permute")
_COPY_HOOKS = "with {}.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):"


class _Saving(NamedTuple):
    """One of the user's expressions that saved a changed tensor."""

    location: SourceLocation
    by_slot: dict[str, Conflict]


def _savings(context: Context, finding: Changed) -> list[_Saving]:
    """Return all the expressions that saved, or none if one of them is not in the user's source."""
    savings: dict[ast.AST, _Saving] = {}
    for conflict in finding.conflicts:
        location = context.program.location(context.trace.site_of(conflict.node))
        if location is None:
            return []
        savings.setdefault(location.node, _Saving(location, {})).by_slot[conflict.slot] = conflict
    return list(savings.values())


def clone_at_save(context: Context, finding: Changed) -> Iterator[Repair]:
    savings = _savings(context, finding)
    if len(savings) > _MOST_PLACES:
        return
    replacements = []
    for location, by_slot in savings:
        for conflict in by_slot.values():
            expressions = _saved_expressions(context, finding, location, conflict)
            if not expressions:
                return
            replacements += [each for code, node in expressions for each in rewrite.append(code, node, ".clone()")]
    title = f"Give backward a copy of {quoted_or(finding.name, 'the saved tensor')}."
    yield Repair(title, SAME_GRADIENTS, replacements, keeps_gradients=True)


def _saved_expressions(
    context: Context, finding: Changed, saving: SourceLocation, conflict: Conflict
) -> list[Expression]:
    """Return the expressions whose clone would part the saved tensor from the one that is written to."""
    code, node = saving.code, saving.node
    if conflict.slot.startswith("ctx."):
        return kept_on_ctx(context, conflict)
    if conflict.slot == "result":
        return [Expression(code, node)] if _evaluates_to_result(context, finding, saving, conflict) else []

    words = words_for_tensor(context, finding)
    operands = operands_of(context, saving, context.trace.site_of(conflict.node))
    if named := [operand for operand in operands if refers_to(operand, words)]:
        return [Expression(code, operand) for operand in named]
    if conflict.slot == "tensors":
        return saved_by_function(context, finding, saving, conflict)
    if finding.is_weight or conflict.route == "checkpoint":
        return []
    if isinstance(node, (ast.BinOp, ast.AugAssign)):
        operand = _operand_in_slot(node, conflict.slot)
        return [Expression(code, operand)] if operand and not isinstance(operand, NO_TENSOR) else []
    is_layers_own = conflict.slot.startswith(("running_", "weight", "bias"))
    if len(operands) == 1 and not is_layers_own and not _is_written_in_same_call(context, finding, conflict):
        return [Expression(code, operands[0])]
    return []


def _operand_in_slot(node: ast.BinOp | ast.AugAssign, slot: str) -> ast.expr | None:
    if isinstance(node, ast.AugAssign):
        return node.value if slot in _RIGHT_SLOTS else None
    return node.right if slot in _RIGHT_SLOTS or isinstance(node.left, ast.Constant) else node.left


def _is_written_in_same_call(context: Context, finding: Changed, conflict: Conflict) -> bool:
    """Return whether a library both saved and wrote, out of reach of the caller's arguments."""
    trace = context.trace
    return trace.frame_at(finding.write.site) == trace.frame_at(trace.site_of(conflict.node))


def _evaluates_to_result(context: Context, finding: Changed, saving: SourceLocation, conflict: Conflict) -> bool:
    """Return whether the saved result is the value of the user's expression, and not a step on the way in a library."""
    trace, node = context.trace, saving.node
    if not isinstance(node, (ast.Call, ast.BinOp)) or variables.called(node).endswith("_"):
        return False
    if unpacks(saving.code.parent[node]) or _is_written_in_same_call(context, finding, conflict):
        return False
    call = trace.stack(trace.site_of(conflict.node))[: saving.depth + 1]
    for user in context.run.edges.consumers(conflict.node):
        is_in_same_call = user < finding.write.time and trace.stack(trace.site_of(user))[: len(call)] == call
        if is_in_same_call and not _RESHAPING.match(trace.operation_of(user)):
            return False
    return True


@remembered
def _fills_after_saving(context: Context) -> bool:
    """Return whether the run has an RReLU, a copy of whose noise would be empty."""
    operations = set(context.trace.nodes["operation"].tolist())
    return any("Rrelu" in context.trace.word(operation) for operation in operations)


def keep_copies(context: Context, finding: Changed) -> Iterator[Repair]:
    """Have the saving statements keep copies of everything. This needs to know nothing but the statements."""
    statements = dict.fromkeys((each.location.code, each.location.statement) for each in _savings(context, finding))
    if not finding.copies_give_true_gradients or len(statements) > _MOST_PLACES or _fills_after_saving(context):
        return
    replacements = []
    for code, statement in statements:
        torch = context.torch_in(code)
        replacements += [blocks.wrap(code, [statement], _COPY_HOOKS.format(torch.name)), *torch.replacements]
    effect = f"{SAME_GRADIENTS} The copies cost memory until backward."
    yield Repair("Have this statement save copies of its tensors.", effect, replacements, keeps_gradients=True)
