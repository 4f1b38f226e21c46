"""Repairs for two backwards through the same nodes, and the removal of a `retain_graph=True` that is no longer needed."""

import ast
from collections.abc import Iterator
from dataclasses import replace

from workbench.repair import splices
from workbench.repair.context import Context
from workbench.repair.edits import Repair, Splice
from workbench.syntax import variables
from workbench.syntax.code import Spot
from workbench.trace.tables import between


def without_retain_graph(context: Context, repair: Repair) -> Repair:
    """Once the carry is gone, the failing backward may free its graph, unless another in the same turn comes after it."""
    fault, trace = context.fault, context.run.trace
    spot = fault.backward and context.spot(fault.backward.site)
    flag = spot and variables.keyword(spot.node, "retain_graph")
    if not spot or not flag or not variables.is_true(flag.value) or not fault.carry:
        return repair
    in_loop = [site for site in set(trace.backwards["site"].tolist()) if fault.carry.loop in trace.loops_at(site)]
    inner_loops = trace.loops_at(fault.backward.site)[-1:] != (fault.carry.loop,) if fault.backward else True
    if len(in_loop) > 1 or (inner_loops and fault.cause != "state"):
        return repair
    return replace(repair.plus([splices.without_argument(spot.code, spot.node, flag)]), drops_retain_graph=True)


def share_the_graph(context: Context) -> Iterator[Repair]:
    """The one case that `retain_graph=True` is meant for, as long as no step in between changes what the graph saved."""
    fault, run = context.fault, context.run
    spot = fault.writes and context.spot(fault.writes[0].site)
    if not spot or variables.called(spot.node) not in ("backward", "grad", "manual_backward"):
        return
    shared = set(run.edges.weights_below(conflict.node for conflict in fault.conflicts))
    stepped = set(between(run.iterations.steps, fault.writes[0].time, fault.time)["weight"].tolist())
    if stepped and not stepped & shared:
        yield from _detach_shared(context, fault.writes[0].time)
    if stepped & shared:
        row = run.trace.backward(fault.time)
        others = set(run.edges.weights_below([] if row is None else [int(row["root"])])) - shared
        if (
            {run.notes.weights[weight].optimizer for weight in others}
            - {0}
            - {run.notes.weights[w].optimizer for w in shared}
        ):
            yield from _detach_shared(context, fault.time)
        return
    if (
        variables.called(spot.node) == "grad"
        and not variables.keyword(spot.node, "create_graph")
        and _is_by_input(spot)
    ):
        yield Repair("create_graph", "", (splices.with_keyword(spot.code, spot.node, "create_graph", "True"),))
    yield Repair("retain", "", (splices.with_keyword(spot.code, spot.node, "retain_graph", "True"),))


def _is_by_input(spot: Spot) -> bool:
    """A derivative by the inputs (a force, a penalty) is as a rule part of the loss. One by the weights is a measurement."""
    given = variables.keyword(spot.node, "inputs")
    inputs = given.value if given else spot.node.args[1] if len(spot.node.args) > 1 else None
    words = variables.keys_in(inputs) if inputs else set()
    return not any(part in word for word in words for part in ("param", "weight"))


def _detach_shared(context: Context, backward: int) -> Iterator[Repair]:
    """This backward trains another model, as a GAN's discriminator does, and has no business in the shared part."""
    fault, run = context.fault, context.run
    first = run.trace.backward(backward)
    if not fault.entry or first is None or not fault.names:
        return
    reached = run.edges.below([int(first["root"])])
    sites = {run.trace.site_of(user) for user in run.edges.consumers(fault.entry[1]) if user in reached}
    names = {holder.name for census in run.notes.censuses for node, holder in census.holders if node == fault.entry[1]}
    changes: list[Splice] = []
    for site in sites:
        uses = [
            (spot.code, part)
            for spot in context.program.spots(site)
            for part in ast.walk(spot.node)
            if isinstance(part, (ast.Name, ast.Attribute)) and ast.unparse(part) in names
        ]
        if not uses or (backward != fault.time and site == run.trace.site_of(fault.entry[0])):
            return
        changes += splices.followed_by(*uses[0], ".detach()")
    if changes:
        yield Repair("detach_shared", fault.names[0], tuple(changes))
