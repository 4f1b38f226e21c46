"""Repairs for two backwards through the same operations within one iteration."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from workbench.analysis.events import write_event
from workbench.analysis.gradient_flow import optimizers_of
from workbench.findings.context import Context
from workbench.findings.finding import Finding
from workbench.findings.kind import Strategy
from workbench.findings.kinds.freed.detaching import detach_in_first, detach_in_second
from workbench.findings.kinds.freed.find import Freed
from workbench.findings.kinds.freed.sharing import Sharing, sharing_of
from workbench.findings.repair import Repair
from workbench.findings.shared.carry import repairs as carry_repairs
from workbench.findings.shared.optimizers.next_step import is_zeroed_between, next_steps, zeroed_unused
from workbench.findings.shared.optimizers.own_weights import only_own_weights
from workbench.findings.shared.rerun.after_write import forward_after_write
from workbench.findings.words import named
from workbench.source import rewrite, variables
from workbench.source.edits import Replacement
from workbench.source.torch_calls import BACKWARD_METHODS


def strategies(context: Context, finding: Finding) -> Sequence[Strategy[Any]]:
    if not isinstance(finding, Freed):
        return []
    if finding.carry:
        return carry_repairs.strategies(context, finding)
    if not finding.writes:
        return []
    sharing = sharing_of(context.run, finding)
    if sharing.stepped & sharing.shared:  # the shared part is out of date, so keeping its graph would not do
        if _second_is_for_another_model(context, finding, sharing):
            return [detach_in_second, retain_for_own_weights, forward_after_step]
        return [forward_after_step]
    if sharing.stepped and (_is_adversarial(sharing) or _is_discarded(context, finding)):
        return [detach_in_first, retain, forward_after_step]
    if sharing.shared == sharing.first and _second_is_for_another_model(context, finding, sharing):
        return [detach_in_second, retain]
    by_parameters = finding.writes[0].site in context.run.notes.derivatives_by_parameters
    # A derivative by the inputs (a force, a penalty) is as a rule part of the loss. One by the weights is a measurement.
    keeping = [retain, create_graph] if by_parameters else [create_graph, retain]
    return [*keeping, detach_in_first, forward_after_step] if sharing.stepped else keeping


def _second_is_for_another_model(context: Context, finding: Freed, sharing: Sharing) -> bool:
    steps = next_steps(context, finding.backward)
    if len(steps) == 1:
        return steps[0].weights.isdisjoint(sharing.shared)
    return bool(optimizers_of(context.run, sharing.second) - optimizers_of(context.run, sharing.shared))


def _is_adversarial(sharing: Sharing) -> bool:
    """Return whether the second loss goes through the model that the first has trained, as a generator's does."""
    return not sharing.stepped.isdisjoint(sharing.second)


def _is_discarded(context: Context, finding: Freed) -> bool:
    return is_zeroed_between(context, finding.writes[0].site, finding.backward.site)


def forward_after_step(context: Context, finding: Freed) -> Iterator[Repair]:
    """With a step between the two backwards, the second can have a forward pass of its own."""
    for step in sharing_of(context.run, finding).steps[:1]:
        yield from forward_after_write(context, write_event(context.trace, step), finding.backward)


def _first_backward_with(context: Context, finding: Freed, keyword: str, *functions: str) -> list[Replacement]:
    call = context.program.location(finding.writes[0].site)
    if call is None or variables.called(call.node) not in functions:
        return []
    return [rewrite.set_keyword(call.code, call.node, keyword, "True")]


def _retaining(context: Context, finding: Freed) -> list[Replacement]:
    return _first_backward_with(context, finding, "retain_graph", *BACKWARD_METHODS, "grad")


def retain(context: Context, finding: Freed) -> Iterator[Repair]:
    """This is the one case that `retain_graph=True` is meant for: no step changes what the graph has saved."""
    run = context.run
    repair = Repair(
        "Have the first backward keep the graph.",
        "Each backward gives the gradient of its own loss. No weight of the shared part changes in between.",
        _retaining(context, finding),
    )
    sharing = sharing_of(run, finding)
    is_derivative = bool(_first_backward_with(context, finding, "retain_graph", "grad"))
    both_reach_two_models = (
        len(optimizers_of(run, sharing.first & sharing.second)) > 1 and sharing.first > sharing.shared
    )
    is_never_used = _is_discarded(context, finding) or sharing.shared <= zeroed_unused(context, finding.backward)
    if both_reach_two_models and not is_derivative and not is_never_used:
        cost = f"Both losses then add to the gradients of {named(run.weight_names(sorted(sharing.shared)), 2)}."
        repair = replace(repair.extended([], cost), pollutes=True)
    yield repair


def retain_for_own_weights(context: Context, finding: Freed) -> Iterator[Repair]:
    if retaining := _retaining(context, finding):
        for repair in only_own_weights(context, finding):
            yield repair.extended(retaining, "The first backward keeps the graph for it.")


def create_graph(context: Context, finding: Freed) -> Iterator[Repair]:
    call = context.program.location(finding.writes[0].site)
    if call and not variables.keyword(call.node, "create_graph"):
        yield Repair(
            "Make the derivative part of the graph.",
            "A loss that uses the derivative then trains the model through it too.",
            _first_backward_with(context, finding, "create_graph", "grad"),
            keeps_gradients=False,
            choose_if="the derivative is part of a loss",
        )
