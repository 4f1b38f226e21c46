"""Repairs that make a constant of a value which was computed once."""

import ast
from collections.abc import Iterator

import numpy as np

from workbench.analysis.gradient_flow import trained_weights
from workbench.findings.context import Context
from workbench.findings.repair import Repair
from workbench.findings.shared.carry.caches import set_in_constructors
from workbench.findings.shared.carry.carry import BackwardFinding
from workbench.findings.shared.carry.detaching import detached_at
from workbench.findings.shared.carry.effects import with_effects_of_detaching, without_retain_graph
from workbench.findings.shared.carry.stored import carried_tensors
from workbench.findings.shared.rerun.in_loop import find_computation
from workbench.findings.words import quoted_or
from workbench.source import rewrite
from workbench.source.edits import Replacement, all_or_nothing


def detach_constant(context: Context, finding: BackwardFinding) -> Iterator[Repair]:
    assert finding.carry is not None
    each = [
        detached_at(context, store) if store else _detached_where_made(context, made_at)
        for made_at, store in carried_tensors(context, finding)
    ]
    if not all(each):
        in_constructors = set_in_constructors(context, finding.carry)
        each = [rewrite.append(found.code, found.statement.value, ".detach()") for found in in_constructors]
    replacements = all_or_nothing(each)
    repair = Repair(
        f"Treat {quoted_or(finding.carry.name, 'the value')} as a constant.",
        "It keeps its first value.",
        replacements,
        keeps_gradients=False,
        choose_if="it is a fixed target, input or weighting",
    )
    yield from with_effects_of_detaching(context, finding, repair)


def as_new_leaf(context: Context, finding: BackwardFinding) -> Iterator[Repair]:
    """`x = torch.rand(3, requires_grad=True) * 2` is meant to be a leaf. The one that it was computed from has no name."""
    assert finding.carry is not None
    producers = {edge.producer for edge in finding.carry.crossings}
    if context.run.edges.weights_below(producers):
        return
    replacements = []
    for _, store in carried_tensors(context, finding):
        if store is None or store.inner_steps or not isinstance(store.statement, ast.Assign):
            return
        replacements += rewrite.append(store.code, store.assignment.value, ".detach().requires_grad_()")
    repair = Repair(
        f"Make {quoted_or(finding.carry.name, 'the value')} a starting point for gradients.",
        "It keeps its value, and gradients stop at it. No weight lies behind it.",
        replacements,
    )
    yield without_retain_graph(context, finding, repair)


def _detached_where_made(context: Context, site: int) -> list[Replacement]:
    location = context.program.location(site)
    if location and isinstance(location.statement, ast.Assign) and location.statement.value is location.node:
        return rewrite.append(location.code, location.node, ".detach()")
    return []


def without_a_graph(context: Context, finding: BackwardFinding) -> Iterator[Repair]:
    """What comes only from weights that are not being trained, such as a teacher's, needs no graph at all."""
    carry, run = finding.carry, context.run
    assert carry is not None
    computation = find_computation(context, carry)
    if computation is None or any(True for _ in detach_constant(context, finding)):
        return
    code, starts = computation.home, computation.starts
    sites = [
        site for site in range(len(run.notes.sites)) if any(context.program.runs_in(site, each) for each in starts)
    ]
    made = context.trace.nodes["time"][np.isin(context.trace.nodes["site"], sites)].tolist()
    behind = run.edges.weights_below([*made, *(edge.producer for edge in carry.crossings)])
    if not behind or not trained_weights(run).isdisjoint(behind):
        return
    repair = Repair(
        f"Compute {quoted_or(carry.name, 'the value')} under no_grad.",
        "It comes from weights that no optimizer trains, so the others get the same gradients without its graph.",
        context.under_no_grad(code, *([each] for each in starts)),
    )
    yield without_retain_graph(context, finding, repair)
