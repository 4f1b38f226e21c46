"""Repairs that compute a value in the iteration that uses it."""

import ast
from collections.abc import Iterator

from workbench.findings.context import Context
from workbench.findings.repair import Repair
from workbench.findings.shared.carry.carry import BackwardFinding
from workbench.findings.shared.carry.effects import without_retain_graph
from workbench.findings.shared.rerun.in_loop import forward_in_loop
from workbench.findings.shared.rerun.placing import Route, computed_later
from workbench.findings.shared.rerun.statements import statements_that_made
from workbench.source import usage


def after_the_step(context: Context, finding: BackwardFinding) -> Iterator[Repair]:
    """A value for the next iteration is computed after this iteration's step, rather than before."""
    assert finding.carry is not None
    if not finding.writes:
        return
    siblings = context.program.siblings(context.trace.site_of(finding.carry.producer), finding.writes[0].site)
    if siblings is None or not siblings.are_in_order:
        return
    code, block = siblings.code, siblings.block
    step = _last_step_from(context, siblings.second, block)
    above = [*usage.statements_before(code, step), step]
    graph = context.run.edges.below(edge.producer for edge in finding.carry.crossings)
    starts = statements_that_made(context, graph, block[: block.index(step)])
    next_iteration = [*block[block.index(step) + 1 :], *block[: block.index(siblings.first)]]
    if repair := computed_later(context, Route(code, above, code, next_iteration, after=step), starts):
        yield repair


def _last_step_from(context: Context, first: ast.stmt, block: list[ast.stmt]) -> ast.stmt:
    sites = set(context.run.iterations.steps["site"].tolist())
    following = block[block.index(first) :]
    return [first, *(each for each in following if any(context.program.runs_in(site, each) for site in sites))][-1]


def inside_the_loop(context: Context, finding: BackwardFinding) -> Iterator[Repair]:
    assert finding.carry is not None
    for repair in forward_in_loop(context, finding.carry):
        yield without_retain_graph(context, finding, repair)
