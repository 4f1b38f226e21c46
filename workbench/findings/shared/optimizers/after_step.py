"""Detaches what one model has computed, once that model has had its step and another goes on to use it."""

import ast
from collections.abc import Iterator

from workbench.findings.context import Context
from workbench.findings.repair import Repair
from workbench.findings.shared.carry.carry import BackwardFinding
from workbench.findings.shared.carry.detaching import DETACH, imports_for, paths_beside, reassignments
from workbench.findings.shared.optimizers.next_step import next_steps
from workbench.findings.words import named
from workbench.source import blocks, usage
from workbench.source.containers import whole_of
from workbench.source.program import Siblings
from workbench.trace.records import GLOBAL, Holder


def detach_after_step(context: Context, finding: BackwardFinding, siblings: Siblings) -> Iterator[Repair]:
    """`siblings` are the step and the failing backward. One edit after the step covers every later use."""
    run, write = context.run, finding.writes[0]
    steps = next_steps(context, finding.backward)
    outdated = {node for node in run.edges.above(conflict.node for conflict in finding.conflicts) if node < write.time}
    own_nodes = [node for node in run.nodes_reached_by(finding.time) if node > write.time]
    entered = {below for node in own_nodes for below in run.edges.inputs(node) if below in outdated}
    behind = run.edges.weights_below(entered)
    if not steps or not entered or any(not step.weights.isdisjoint(behind) for step in steps):
        return

    users = [*siblings.between, siblings.second, *steps[0].before]
    holders = _old_values_used(context, finding, siblings, users)
    if not entered <= {node for node, _ in holders}:
        return
    wholes = {whole_of(holder).name: paths_beside(context, holder, whole_of(holder).steps) for _, holder in holders}
    if lines := reassignments(wholes, DETACH):
        yield Repair(
            f"Detach {named(list(wholes))} before the other model uses {'it' if len(wholes) == 1 else 'them'}.",
            "The other model gets the gradient of its loss as you wrote it. That loss adds nothing to the first model.",
            [blocks.insert_after(siblings.code, siblings.first, lines), *imports_for(context, siblings.code, *lines)],
            choose_if="that loss is meant to train only the other model",
        )


def _old_values_used(
    context: Context, finding: BackwardFinding, siblings: Siblings, users: list[ast.stmt]
) -> list[tuple[int, Holder]]:
    """Return the tensors from before the step that lead to a changed weight, and that the users read by name."""
    run, write = context.run, finding.writes[0]
    scope = siblings.code.scope(siblings.first)
    depths = {GLOBAL} if isinstance(scope, ast.Module) else set()
    depths |= {location.depth for location in context.program.locations(write.site) if location.scope is scope}
    stepped = run.iterations.steps[run.iterations.steps["time"] == write.time]["weight"].tolist()
    from_stepped = run.edges.above(~weight for weight in stepped)
    snapshot = next((each for each in run.notes.snapshots if each.time >= finding.time), None)
    return [
        (node, holder)
        for node, holder in (snapshot.holders if snapshot else ())
        if node < write.time and node in from_stepped and holder.depth in depths
        if usage.reads_first(users, usage.path_of(ast.parse(whole_of(holder).name, mode="eval").body))
    ]
