"""Computes a value in each iteration that was computed once, above the loop."""

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from workbench.findings.context import Context
from workbench.findings.repair import Repair
from workbench.findings.shared.carry.carry import Carry
from workbench.findings.shared.rerun.placing import Route, computed_later
from workbench.findings.shared.rerun.statements import (
    can_move,
    statements_that_made,
    variables_with_weights,
    with_their_flow,
)
from workbench.source import usage, variables
from workbench.source.code import Code
from workbench.source.program import SourceLocation


class Computation(NamedTuple):
    """Where a value was computed that a loop uses in each iteration."""

    loop: SourceLocation
    home: Code
    above: list[ast.stmt]
    starts: list[ast.stmt]
    """Those of the statements above the loop that made its graph."""


def find_computation(context: Context, carry: Carry) -> Computation | None:
    loop = context.program.loop_location(carry.loop)
    if loop is None:
        return None
    for home, above in _places_above(context, loop):
        if starts := _seen_starts(context, carry, above) or _starts_by_source(context, carry, loop, above):
            return Computation(loop, home, above, starts)
    return None


def forward_in_loop(context: Context, carry: Carry) -> Iterator[Repair]:
    computation = find_computation(context, carry)
    route = _route(context, carry, computation) if computation else None
    if computation and route and (repair := computed_later(context, route, computation.starts)):
        yield repair


def _places_above(context: Context, loop: SourceLocation) -> Iterator[tuple[Code, list[ast.stmt]]]:
    """Yield what stands above the loop, and then each earlier cell, whose variables the loop can see too."""
    yield loop.code, usage.statements_before(loop.code, loop.node)
    for code in context.program.codes():
        if code.is_cell and loop.code.is_cell and code is not loop.code:
            yield code, code.tree.body


def _seen_starts(context: Context, carry: Carry, above: Sequence[ast.stmt]) -> list[ast.stmt]:
    """Return the statements that were seen to make the carried graph, if they made all of it that was seen."""
    graph = context.run.edges.below(edge.producer for edge in carry.crossings)
    by_site = {
        context.trace.site_of(node): node for node in graph if context.trace.frame_at(context.trace.site_of(node))
    }
    if all(statements_that_made(context, [node], above) for node in by_site.values()):
        return statements_that_made(context, by_site.values(), above)
    return []


def _starts_by_source(
    context: Context, carry: Carry, loop: SourceLocation, above: Sequence[ast.stmt]
) -> list[ast.stmt]:
    """Return the statements that lead from the weights to the carried variable, for a graph that was made out of sight.

    That is so if it was made in a cell that was not checked, or if an object such as a distribution has cached it.
    """
    wanted = {holder.root for holders in carry.holders for holder in holders} - variables.binds(loop.node)
    from_weights = set(variables_with_weights(context))
    computed = []
    for statement in above:
        if variables.reads(statement).isdisjoint(from_weights):
            continue
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            from_weights.add(statement.name)
        elif can_move(context, statement):
            from_weights |= usage.defines(statement)
            computed.append(statement)
    starts: list[ast.stmt] = []
    for statement in reversed(computed):
        if usage.defines(statement) & wanted:
            starts.insert(0, statement)
            wanted = wanted - usage.replaces(statement) | variables.reads(statement)
    return starts


def _route(context: Context, carry: Carry, computation: Computation) -> Route | None:
    """Return the way to the first statement of the loop's body that needs the values."""
    loop, home, above, starts = computation
    body = loop.node.body
    results = usage.defines(*with_their_flow(above, starts, [loop.node]))
    header = [loop.node.test] if isinstance(loop.node, ast.While) else [loop.node.target, loop.node.iter]
    if _hands_out(header[-1], results) or _are_shadowed(loop, home, results):
        return None
    reading = statements_that_made(context, [edge.consumer for edge in carry.crossings], body)
    for position, statement in enumerate(body):
        if statement in reading or usage.touches(results, usage.uses(statement)):
            return Route(home, above, loop.code, body[position:], [*header, *body[:position]], repeats=True)
    return None


def _hands_out(header: ast.expr, results: set[str]) -> bool:
    """Return whether the loop goes over the values themselves, rather than over their number."""
    counting = [use for call in variables.calls(header, "len", "range") for use in usage.uses(call)]
    return usage.touches(results, usage.uses(header) - set(counting))


def _are_shadowed(loop: SourceLocation, home: Code, results: set[str]) -> bool:
    """Return whether the loop is in a function that gets an earlier cell's values under names of its own."""
    return (
        home is not loop.code
        and not isinstance(loop.scope, ast.Module)
        and not usage.touches(results, usage.uses(loop.node))
    )
