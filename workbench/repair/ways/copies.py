"""Repairs that give backward a copy of its own, and leave the write and everyone who reads its result as they are."""

import ast
import re
from collections.abc import Iterator

from workbench.repair import splices
from workbench.repair.context import Context
from workbench.repair.edits import Repair, Splice
from workbench.repair.operands import NO_TENSOR, is_single, operands_of, refers_to, related_words
from workbench.repair.ways.custom import ctx_assignments, custom_saves
from workbench.syntax import variables
from workbench.syntax.code import Code, Spot
from workbench.trace.records import Conflict

_MOST_PLACES = 6
_RIGHT_SLOTS = {"other", "mat2", "vec", "tensor", "exponent", "batch2"}
_COPY_HOOKS = "with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):"


def clone_at_save(context: Context) -> Iterator[Repair]:
    places = context.saving_spots()
    changes: list[Splice] = []
    for spot, positions in places[:_MOST_PLACES]:
        conflicts = {
            context.fault.conflicts[position].slot: context.fault.conflicts[position] for position in positions
        }
        found = [spot and _saved_expressions(context, spot, conflict) for conflict in conflicts.values()]
        if not all(found):
            return
        for code, node in dict.fromkeys(place for places in found for place in places or ()):
            changes += splices.followed_by(code, node, ".clone()")
    if len(places) <= _MOST_PLACES:
        yield Repair("clone", context.subject, tuple(changes))


def _saved_expressions(context: Context, spot: Spot, conflict: Conflict) -> list[tuple[Code, ast.expr]]:
    node = spot.node
    if conflict.slot.startswith("ctx."):
        return [(code, value) for code, _, value in ctx_assignments(context, conflict)]
    if conflict.slot == "result":
        is_value = isinstance(node, (ast.Call, ast.BinOp)) and not variables.called(node).endswith("_")
        return [(spot.code, node)] if is_value and _is_last_node(context, conflict) and is_single(spot) else []
    related = related_words(context, spot)
    operands = operands_of(node)
    named = [operand for operand in operands if refers_to(operand, related)]
    if named:
        return [(spot.code, operand) for operand in named]
    if conflict.slot == "tensors":
        return custom_saves(context, spot, conflict)
    if context.fault.is_weight or conflict.route == "checkpoint":
        return []
    if isinstance(node, (ast.BinOp, ast.AugAssign)):
        left, right = (node.left, node.right) if isinstance(node, ast.BinOp) else (None, node.value)
        chosen = right if conflict.slot in _RIGHT_SLOTS or isinstance(left, ast.Constant) else left
        return [(spot.code, chosen)] if chosen and not isinstance(chosen, NO_TENSOR) else []
    takes_input = not _written_inside(context, conflict) and not _is_buffer(context)
    return [(spot.code, operands[0])] if len(operands) == 1 and takes_input else []


def _written_inside(context: Context, conflict: Conflict) -> bool:
    """Whether the write happened within the same call as the save, out of reach of the caller's arguments."""
    trace = context.run.trace
    return trace.frame_at(context.fault.writes[0].site) == trace.frame_at(trace.site_of(conflict.node))


def _is_buffer(context: Context) -> bool:
    return bool(re.search(r"\.(running_\w+|weight\w*|bias)$", context.subject))


def _is_last_node(context: Context, conflict: Conflict) -> bool:
    """Whether the saved result is what the user's expression evaluates to, and not a step on the way inside a library."""
    trace = context.run.trace
    site = trace.site_of(conflict.node)
    if _written_inside(context, conflict):
        return False
    depth = max(depth for depth, frame in enumerate(trace.stack(site)) if frame.user)
    later = [user for user in context.run.edges.consumers(conflict.node) if user < context.fault.writes[0].time]
    inside = (user for user in later if trace.stack(trace.site_of(user))[: depth + 1] == trace.stack(site)[: depth + 1])
    return all(
        re.match("View|Unsafe|Reshape|Squeeze|Unsqueeze|Transpose|Permute", trace.operation_of(user)) for user in inside
    )


def keep_copies(context: Context) -> Iterator[Repair]:
    """The last resort, which needs to know only the statement: have it save copies of everything."""
    places = context.saving_spots()
    if context.fault.conflicts[0].route in ("ctx", "checkpoint", "hooks") or context.fault.cause == "backward":
        return
    operations = {context.run.trace.word(word) for word in set(context.run.trace.nodes["operation"].tolist())}
    statements = dict.fromkeys((spot.code, spot.statement) for spot, _ in places if spot)
    # RReLU fills its noise after saving it, so a copy would be empty.
    if (
        all(spot for spot, _ in places)
        and len(statements) <= _MOST_PLACES
        and not any("Rrelu" in op for op in operations)
    ):
        changes = [splices.under(code, [statement], _COPY_HOOKS) for code, statement in statements]
        imports = (splice for code, _ in statements for splice in context.torch(code))
        yield Repair("keep_copies", context.subject, tuple(changes)).plus(imports)
