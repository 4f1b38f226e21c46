"""Tells a stop of the gradient that may be meant from one that the rest of the program contradicts."""

import ast

from workbench.analysis.training import weights_of
from workbench.findings.context import Context
from workbench.findings.kinds.cut.breaks import Break, Way
from workbench.findings.shared.learning.parts import is_within
from workbench.trace.records import Owner


def may_be_meant(context: Context, at: Break, weights: list[int]) -> bool:
    """`detach` and `no_grad` are how a part is frozen. They are faults only if the weights were chosen for training."""
    if at.way not in (Way.DETACH, Way.GRAD_OFF):
        return False
    return _is_optional(at) or not _were_chosen(context, set(weights))


def _is_optional(at: Break) -> bool:
    """Return whether the stop hangs on a condition, as in a model whose backbone is thawed later."""
    code = at.switch.code if at.switch else at.location.code
    node = at.switch.expression if at.switch else at.location.node
    if at.switch and any(not isinstance(argument, ast.Constant) for argument in getattr(node, "args", ())):
        return True
    is_in_choice = any(isinstance(outer, ast.IfExp) for outer in code.enclosing(node))
    return is_in_choice or isinstance(code.parent[code.statement(node)], ast.If)


def _were_chosen(context: Context, weights: set[int]) -> bool:
    """Return whether more speaks for training the weights than that their optimizer was given a whole model."""
    training, notes = context.run.training, context.run.notes
    groups = [set(group) for optimizer in training.optimizers_in_use for group in optimizer.groups]
    if any(group & weights and not group & training.with_gradient for group in groups):
        return True
    models = _models_of(context, weights)
    if any(is_within(name, model) for name in notes.frozen for model in models):
        return True  # the program freezes parts by `requires_grad`, and has left these out
    sharing = [weights_of(optimizer) for optimizer in training.optimizers_in_use if weights_of(optimizer) & weights]
    learning = set().union(*sharing) & training.with_gradient
    return bool(models) and models.isdisjoint(_models_of(context, learning))


def _models_of(context: Context, weights: set[int]) -> set[str]:
    """Return the names of the outermost modules that hold the weights."""
    models = set()
    for weight in weights:
        if holder := context.run.notes.weights[weight].holder:
            kinds = [kind for _, kind in holder.steps]
            outside = kinds.index(Owner.MODULE) if Owner.MODULE in kinds else len(kinds)
            models.add(holder.root + "".join(step for step, _ in holder.steps[:outside]))
    return models
