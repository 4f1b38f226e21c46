"""Runs the part of a forward pass that a write has outdated again, after the write."""

import ast
from collections.abc import Iterator

from workbench.analysis.events import Event
from workbench.findings.context import Context
from workbench.findings.repair import Repair
from workbench.findings.shared.rerun.placing import Route, computed_later
from workbench.findings.shared.rerun.statements import statements_that_made
from workbench.source import usage
from workbench.source.program import Siblings
from workbench.trace.tables import NONE, between


def forward_after_write(context: Context, write: Event, backward: Event) -> Iterator[Repair]:
    siblings = context.program.siblings(write.site, backward.site)
    if siblings is None or not siblings.are_in_order:
        return
    code, block = siblings.code, siblings.block
    last_write = _last_write(context, siblings, write, backward)
    users = block[block.index(last_write) + 1 :]
    above = usage.statements_before(code, users[0])

    failed = [conflict.node for conflict in context.run.notes.conflicts if conflict.backward == backward.time]
    failed_sites = {context.trace.site_of(node): node for node in failed}
    if not all(statements_that_made(context, [node], above) for node in failed_sites.values()):
        return
    starts = statements_that_made(context, _outdated(context, failed, write, backward), above)
    if repair := computed_later(context, Route(code, above, code, users, after=last_write), starts):
        yield repair


def _last_write(context: Context, siblings: Siblings, write: Event, backward: Event) -> ast.stmt:
    """Return the write's statement, or else the last one between it and the backward that updates weights."""
    sites = set(between(context.run.iterations.steps, write.time, backward.time)["site"].tolist())
    updates = [each for each in siblings.between if any(context.program.runs_in(site, each) for site in sites)]
    return updates[-1] if updates else siblings.first


def _outdated(context: Context, failed: list[int], write: Event, backward: Event) -> set[int]:
    """Return the nodes of the backward that were computed from a failed node, or from a weight that has changed since."""
    run = context.run
    changed = set(between(run.iterations.steps, write.time, backward.time)["weight"].tolist()) - {NONE}
    reached = run.nodes_reached_by(backward.time)
    starts = reached.intersection([*failed, *(~weight for weight in changed)])
    return {node for node in run.edges.above_among(starts, reached) if node > 0}
