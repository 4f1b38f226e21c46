"""Besides the repairs of any changed tensor, there are copies for memory shared with NumPy and for `ctx`."""

import ast
from collections.abc import Iterator, Sequence

from workbench.findings.context import Context
from workbench.findings.kind import Strategy
from workbench.findings.repair import SAME_GRADIENTS, Repair
from workbench.findings.shared.changes import copies, repairs
from workbench.findings.shared.changes.custom_functions import kept_on_ctx, methods_of
from workbench.findings.shared.changes.finding import Changed
from workbench.findings.shared.changes.operands import refers_to, words_for_tensor
from workbench.findings.words import quoted_or
from workbench.source import rewrite, variables
from workbench.source.code import Code
from workbench.source.edits import Replacement
from workbench.trace.tables import NONE


def strategies(context: Context, finding: Changed) -> Sequence[Strategy[Changed]]:
    return repairs.strategies(context, finding, [copy_array, copies.clone_at_save, save_for_backward])


def copy_array(context: Context, finding: Changed) -> Iterator[Repair]:
    """Copy where the memory comes to be shared: on the way to NumPy, or on the way from it."""
    if finding.conflict.route != "numpy":
        return
    came_from_numpy = finding.conflict.exposed == NONE
    replacements = _copied_from_numpy(context, finding) if came_from_numpy else _copied_to_numpy(context, finding)
    title = f"Copy {quoted_or(finding.name, 'the tensor')} rather than share its memory with NumPy."
    yield Repair(title, SAME_GRADIENTS, replacements, keeps_gradients=True)


def _copied_to_numpy(context: Context, finding: Changed) -> list[Replacement]:
    call = context.program.location(finding.conflict.exposed)
    if call is None or variables.called(call.node) != "numpy" or finding.is_weight:
        return []
    # An array that was taken before the save may be the very way in which the tensor is filled.
    siblings = context.program.siblings(finding.saved.site, finding.conflict.exposed)
    is_taken_after_save = siblings is not None and siblings.are_in_order
    if is_taken_after_save and context.program.location(finding.write.site):
        return rewrite.append(call.code, call.node, ".copy()")
    return []


def _copied_from_numpy(context: Context, finding: Changed) -> list[Replacement]:
    words = words_for_tensor(context, finding)
    for saving in reversed(context.program.locations(finding.saved.site)):
        calls = variables.calls(saving.scope, "from_numpy", "as_tensor")
        sharing = [call for call in calls if refers_to(call, words) or _is_assigned_to(saving.code, call, words)]
        if sharing:
            return [each for call in sharing for each in rewrite.append(saving.code, call, ".clone()")]
    return []


def _is_assigned_to(code: Code, call: ast.Call, words: set[str]) -> bool:
    statement = code.statement(call)
    return code.parent[call] is statement and not variables.binds(statement).isdisjoint(words)


def save_for_backward(context: Context, finding: Changed) -> Iterator[Repair]:
    """Save a copy through `save_for_backward` rather than on `ctx`, so that PyTorch checks it from then on."""
    if finding.conflict.route != "ctx":
        return
    kept = kept_on_ctx(context, finding.conflict)
    methods = [method.definition for method in methods_of(context, finding.conflict)]
    if len(kept) != 1 or any(variables.calls(method, "save_for_backward") for method in methods):
        return
    code, value = kept[0]
    statement = code.statement(value)
    target = statement.targets[0] if isinstance(statement, ast.Assign) else None
    if not isinstance(target, ast.Attribute) or not rewrite.is_atom(code, value):
        return
    attributes = [part for method in methods for part in ast.walk(method) if isinstance(part, ast.Attribute)]
    uses = [part for part in attributes if part.attr == target.attr and isinstance(part.ctx, ast.Load)]
    if any(getattr(code.scope(use), "name", "") != "backward" for use in uses):
        return
    saving = f"{code.text(target.value)}.save_for_backward({code.text(value)}.clone())"
    replacements = [rewrite.replace(code, statement, saving)]
    replacements += [rewrite.replace(code, use, f"{code.text(use.value)}.saved_tensors[0]") for use in uses]
    title = "Save a copy with save_for_backward, which PyTorch checks."
    yield Repair(title, SAME_GRADIENTS, replacements, keeps_gradients=True)
