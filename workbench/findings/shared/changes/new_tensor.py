"""Repairs that make a new tensor instead of changing the saved one."""

import ast
from collections.abc import Iterator, Sequence

from workbench.findings.context import Context
from workbench.findings.repair import SAME_GRADIENTS, Repair
from workbench.findings.shared.changes.finding import Changed, Occasion
from workbench.findings.shared.in_place import readers
from workbench.findings.shared.in_place.flag import without_inplace_flag
from workbench.findings.shared.in_place.forms import out_of_place_form
from workbench.findings.shared.in_place.sharers import Onlookers, can_be_assigned, onlookers
from workbench.findings.words import named, quoted_or
from workbench.source import rewrite, variables
from workbench.source.code import Function
from workbench.source.edits import Replacement
from workbench.source.program import SourceLocation
from workbench.trace.tables import Wrote


def _repair(name: str, replacements: Sequence[Replacement], others: Onlookers) -> Repair:
    title = f"Make a new tensor instead of changing {quoted_or(name, 'the saved one')}."
    if others.are_ruled_out:
        return Repair(title, SAME_GRADIENTS, replacements, keeps_gradients=True)
    if not others.names:
        effect = "This line computes what it did before. Any other name for the old tensor now keeps the old values."
        return Repair(title, effect, replacements, choose_if="nothing else relies on seeing the change")
    effect = (
        f"The same tensor also goes by {named(others.names, 2)}, which will now keep the old values. "
        "The gradients change wherever that is used afterwards."
    )
    return Repair(title, effect, replacements, choose_if=f"{named(others.names, 2)} was not meant to change")


def without_flag(context: Context, finding: Changed) -> Iterator[Repair]:
    replacements = without_inplace_flag(context, finding.write.site)
    write = context.program.location(finding.write.site)
    if write and replacements and not _input_is_read_afterwards(write):
        yield _repair(finding.name, replacements, onlookers(context, finding.write.site, None))


def _input_is_read_afterwards(write: SourceLocation) -> bool:
    """After `y = relu(x)`, a later use of `x` sees the result only as long as the call is in place."""
    argument = write.node.args[0] if write.node.args else None
    if not isinstance(argument, ast.Name) or argument.id in variables.binds(write.statement):
        return False
    return readers.is_read_later(write, argument.id)


def out_of_place(context: Context, finding: Changed) -> Iterator[Repair]:
    write = context.program.location(finding.write.site)
    if write is None or finding.write.flags & Wrote.UNVERSIONED:
        return
    statement, code = write.statement, write.code
    target = _target(context, write)
    value = out_of_place_form(write)
    if target is None or value is None or not _can_be_replaced(finding, write, target):
        return
    if not can_be_assigned(context, finding.write.site, target):
        return
    name = code.text(target)
    others = onlookers(context, finding.write.site, target)
    if _is_hook_output(context, finding, write, target):
        yield _repair(name, [rewrite.replace(code, statement, f"return {value}")], others)
    elif isinstance(statement, ast.AugAssign) or (isinstance(statement, ast.Expr) and statement.value is write.node):
        if _new_value_is_used(write, target, others):
            yield _repair(name, [rewrite.replace(code, statement, f"{name} = {value}")], others)
    elif (
        name in variables.binds(statement)
        or isinstance(statement, ast.Return)
        or not readers.is_read_later(write, name)
    ):
        yield _repair(name, [rewrite.replace(code, write.node, value)], others)


def is_seen_by_others(context: Context, finding: Changed) -> bool:
    """Return whether a function's own tensor has a second name that may be read after the write.

    An argument does not count: that a function changes its caller's tensor is as a rule the fault itself.
    """
    write = context.program.location(finding.write.site)
    target = _target(context, write) if write and out_of_place_form(write) else None
    if write is None or target is None or readers.is_argument(write, target):
        return False
    return bool(onlookers(context, finding.write.site, target).names)


def _target(context: Context, write: SourceLocation) -> ast.expr | None:
    writing = write.statement if isinstance(write.statement, ast.AugAssign) else write.node
    return variables.written(writing, context.program.imports(write.code))


def _can_be_replaced(finding: Changed, write: SourceLocation, target: ast.expr) -> bool:
    """Return whether the target is a tensor in its own right, rather than a way to write into another."""
    holds_own_tensor = readers.holds_own_tensor(write, target)
    is_argument = readers.is_argument(write, target)
    is_part_of_another = finding.write.flags & Wrote.VIEW and not holds_own_tensor and not is_argument
    would_lose_its_graph = not finding.write.is_tracked and finding.conflict.slot == "result"  # it is under no_grad
    if finding.is_weight or is_part_of_another or (would_lose_its_graph and finding.occasion is not Occasion.BACKWARD):
        return False
    if not isinstance(target, ast.Name):
        return isinstance(target, (ast.Subscript, ast.Attribute)) and finding.write.is_tracked
    if readers.loops_over(write, target.id):
        return False
    if is_argument:
        return finding.write.is_tracked
    return holds_own_tensor or finding.write.is_tracked or isinstance(write.scope, ast.Module)


def _new_value_is_used(write: SourceLocation, target: ast.expr, others: Onlookers) -> bool:
    """If nothing reads the target again, the write is there for the sake of another name."""
    if not isinstance(target, ast.Name):
        return True
    if isinstance(write.scope, ast.Module):
        return not others.names or readers.is_read_later(write, target.id)
    is_local = readers.last_value_given_to(write, target) is not None or readers.is_argument(write, target)
    return is_local and readers.is_read_later(write, target.id)


def _is_hook_output(context: Context, finding: Changed, write: SourceLocation, target: ast.expr) -> bool:
    """A forward hook hands on a new output by returning it."""
    hook = write.scope
    if not isinstance(hook, Function) or hook.name == "forward" or write.depth == 0:
        return False
    if hook.body[-1] is not write.statement or isinstance(write.statement, ast.Return):
        return False
    caller = context.trace.stack(finding.write.site)[write.depth - 1]
    parameters = [argument.arg for argument in hook.args.args]
    is_output = len(parameters) >= 3 and parameters[-1] == ast.unparse(target)
    return is_output and caller.function.startswith("Module._call_impl")
