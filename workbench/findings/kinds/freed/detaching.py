"""Keeps one of two backwards out of the part that they share, because it trains another model."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from workbench.analysis.edges import Edge
from workbench.findings.context import Context
from workbench.findings.kinds.freed.find import Freed
from workbench.findings.repair import Repair
from workbench.findings.words import named
from workbench.source import rewrite
from workbench.source.code import Code


class _Use(NamedTuple):
    code: Code
    node: ast.expr


def detach_in_first(context: Context, finding: Freed) -> Iterator[Repair]:
    yield from _detach(context, finding.writes[0].time, other=finding.time)


def detach_in_second(context: Context, finding: Freed) -> Iterator[Repair]:
    yield from _detach(context, finding.time, other=finding.writes[0].time)


def _detach(context: Context, backward: int, other: int) -> Iterator[Repair]:
    """Detach every tensor by which one backward enters the graph of the other."""
    run = context.run
    own, others = run.nodes_reached_by(backward), run.nodes_reached_by(other)
    shared = {node for node in own & others if node > 0}
    edges = [Edge(node, below) for node in own - others for below in run.edges.inputs(node)]
    entries = [edge for edge in edges if edge.producer in shared]
    if not any(edge.producer < 0 for edge in edges):
        return  # it has no weights of its own
    other_sites = {context.trace.site_of(node) for node in others}
    others_code = {location.node for site in other_sites for location in context.program.locations(site)}
    uses = [_use_of(context, edge, others_code) for edge in entries]
    found = list(dict.fromkeys(use for use in uses if use))
    if found and all(uses):
        yield Repair(
            f"Detach {named(list(dict.fromkeys(code.text(node) for code, node in found)))} where the other model reads it.",
            "That model's loss no longer sends gradients to what made the tensor.",
            [each for code, node in found for each in rewrite.append(code, node, ".detach()")],
            keeps_gradients=False,
            choose_if="that loss is meant to train only its own model",
        )


def _use_of(context: Context, edge: Edge, others_code: set[ast.AST]) -> _Use | None:
    """Return where the user's code names the tensor on an edge, in an expression that the other loss does not need."""
    names = context.run.names_of(edge.producer)
    for location in context.program.locations(context.trace.site_of(edge.consumer)):
        if location.node in others_code:
            continue
        for part in ast.walk(location.node):
            if isinstance(part, (ast.Name, ast.Attribute, ast.Subscript)) and ast.unparse(part) in names:
                return _Use(location.code, part)
    return None
