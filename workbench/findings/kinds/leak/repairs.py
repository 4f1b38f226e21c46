"""Repairs that let each iteration's graph go."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from workbench.findings.context import Context
from workbench.findings.kind import Strategy
from workbench.findings.kinds.leak.find import Leak
from workbench.findings.repair import Repair
from workbench.findings.shared.carry.detaching import detached_at
from workbench.source import variables
from workbench.source.code import Scope
from workbench.source.edits import Replacement
from workbench.source.remembering import remembered
from workbench.source.stores import Store

_LAST_BACKWARDS = 4


def strategies(context: Context, leak: Leak) -> list[Strategy[Leak]]:
    return [detach_kept_value, loop_under_no_grad]


def detach_kept_value(context: Context, leak: Leak) -> Iterator[Repair]:
    store = leak.store
    if store is None:
        return
    if _is_trained_on(context, store):
        return
    title = "Keep the value without its graph."
    replacements = _untracked(context, store) if store.is_in_place else detached_at(context, store)
    if leak.loop in context.run.iterations.training_loops:
        yield Repair(
            title, "No backward goes through it, so the gradients stay the same.", replacements, keeps_gradients=True
        )
    else:
        yield Repair(title, "Training is not affected, unless you meant to call backward on it.", replacements)


def _untracked(context: Context, store: Store) -> list[Replacement]:
    """Put a write under `no_grad`, unless a loss needs something that the same statement computes."""
    if any(context.program.runs_in(site, store.statement) for site in _sites_of_losses(context)):
        return []
    return context.under_no_grad(store.code, [store.statement])


@remembered
def _sites_of_losses(context: Context) -> set[int]:
    """Return the sites of the last backwards, and of all the operations that they went through."""
    run = context.run
    last_backwards = run.trace.backwards[-_LAST_BACKWARDS:]
    nodes = run.edges.below(last_backwards["root"].tolist())
    return {run.trace.site_of(node) for node in nodes} | set(last_backwards["site"].tolist())


def _is_trained_on(context: Context, store: Store) -> bool:
    """Return whether a loss is computed from what the store has kept, as in `losses[-1].backward()`."""
    word = variables.last_word(store.assignment.target)
    read = _read_by_losses(context)
    if not isinstance(store.assignment.target, ast.Name):
        return word in read.words
    return (store.code.scope(store.statement), word) in read.variables


class _ReadByLosses(NamedTuple):
    words: set[str]
    variables: set[tuple[Scope, str]]


@remembered
def _read_by_losses(context: Context) -> _ReadByLosses:
    """Return what is mentioned in the expressions that computed the last losses."""
    read = _ReadByLosses(set(), set())
    for site in _sites_of_losses(context):
        for location in context.program.locations(site)[-1:]:
            read.words.update(variables.words_in(location.node))
            read.variables.update((location.scope, name) for name in variables.reads(location.node))
    return read


def loop_under_no_grad(context: Context, leak: Leak) -> Iterator[Repair]:
    loop = context.program.loop_location(leak.loop)
    if loop and leak.loop not in context.run.iterations.training_loops:
        yield Repair(
            "Run the loop under no_grad.",
            "No graph is built, so nothing in the loop can be trained on later.",
            context.under_no_grad(loop.code, [loop.node]),
        )
