"""Repairs that let each iteration's graph go."""

import ast
from collections.abc import Iterator

from workbench.findings.context import Context
from workbench.findings.kind import Strategy
from workbench.findings.kinds.leak.find import Leak
from workbench.findings.repair import Repair
from workbench.findings.shared.carry.detaching import detached_at
from workbench.source import variables
from workbench.source.edits import Replacement
from workbench.source.stores import Store

_LAST_BACKWARDS = 4


def strategies(context: Context, leak: Leak) -> list[Strategy[Leak]]:
    return [detach_kept_value, loop_under_no_grad]


def detach_kept_value(context: Context, leak: Leak) -> Iterator[Repair]:
    store = leak.store
    if store is None:
        return
    loss_sites = _sites_of_losses(context)
    if _is_trained_on(context, store, loss_sites):
        return
    title = "Keep the value without its graph."
    replacements = _untracked(context, store, loss_sites) if store.is_in_place else detached_at(context, store)
    if leak.loop in context.run.iterations.training_loops:
        yield Repair(
            title, "No backward goes through it, so the gradients stay the same.", replacements, keeps_gradients=True
        )
    else:
        yield Repair(title, "Training is not affected, unless you meant to call backward on it.", replacements)


def _untracked(context: Context, store: Store, loss_sites: set[int]) -> list[Replacement]:
    """Put a write under `no_grad`, unless a loss needs something that the same statement computes."""
    if any(context.program.runs_in(site, store.statement) for site in loss_sites):
        return []
    return context.under_no_grad(store.code, [store.statement])


def _sites_of_losses(context: Context) -> set[int]:
    """Return the sites of the last backwards, and of all the operations that they went through."""
    run = context.run
    last_backwards = run.trace.backwards[-_LAST_BACKWARDS:]
    nodes = run.edges.below(last_backwards["root"].tolist())
    return {run.trace.site_of(node) for node in nodes} | set(last_backwards["site"].tolist())


def _is_trained_on(context: Context, store: Store, loss_sites: set[int]) -> bool:
    """Return whether a loss is computed from what the store has kept, as in `losses[-1].backward()`."""
    word = variables.last_word(store.assignment.target)
    locations = [location for site in loss_sites for location in context.program.locations(site)[-1:]]
    if not isinstance(store.assignment.target, ast.Name):
        return any(word in variables.words_in(location.node) for location in locations)
    scope = store.code.scope(store.statement)
    return any(word in variables.reads(location.node) for location in locations if location.scope is scope)


def loop_under_no_grad(context: Context, leak: Leak) -> Iterator[Repair]:
    loop = context.program.loop_location(leak.loop)
    if loop and leak.loop not in context.run.iterations.training_loops:
        yield Repair(
            "Run the loop under no_grad.",
            "No graph is built, so nothing in the loop can be trained on later.",
            context.under_no_grad(loop.code, [loop.node]),
        )
