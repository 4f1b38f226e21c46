"""Limits a backward to the weights of the optimizer that steps after it."""

from collections.abc import Iterator

from workbench.analysis.gradient_flow import leading_to
from workbench.analysis.run import Run
from workbench.findings.context import Context
from workbench.findings.repair import Repair
from workbench.findings.shared.carry.carry import BackwardFinding
from workbench.findings.shared.optimizers.next_step import NextStep, next_steps
from workbench.findings.words import quoted
from workbench.source import rewrite, variables
from workbench.source.torch_calls import BACKWARD_METHODS
from workbench.trace.tables import between


def only_own_weights(context: Context, finding: BackwardFinding) -> Iterator[Repair]:
    """This is for a loss that also leads into another model, which has had its step already.

    If the way to its own weights passes nothing that the step has changed, `inputs=` keeps backward out of that model.
    """
    run = context.run
    call = context.program.location(finding.backward.site)
    steps = next_steps(context, finding.backward)
    if call is None or len(steps) != 1 or steps[0].depth != call.depth or steps[0].has_further_backwards:
        return
    if variables.called(call.node) not in BACKWARD_METHODS or variables.keyword(call.node, "inputs"):
        return
    (step,) = steps
    needed = leading_to(run, step.weights, finding.time)
    if not needed or _was_stepped_since(run, needed, finding.time) or run.has_reentrant_checkpoint(finding.time):
        return
    changed = {conflict.node for conflict in run.notes.conflicts if conflict.kind != "freed"}
    if needed.isdisjoint(changed):
        yield Repair(
            f"Have this backward compute gradients only for the weights of {quoted(step.optimizer)}.",
            "Those weights get the gradient of the loss as you wrote it. This backward adds nothing to the others.",
            [rewrite.set_keyword(call.code, call.node, "inputs", _weights_of(run, step))],
            choose_if="this loss is meant to train only those weights",
        )


def _was_stepped_since(run: Run, nodes: set[int], backward: int) -> bool:
    """Return whether one of the nodes computed with a weight that was updated before the backward."""
    steps = between(run.iterations.steps, 0, backward)
    last_step = dict(steps[["weight", "time"]].tolist())
    uses = [(node, run.reshaped_weight(below)) for node in nodes for below in run.edges.inputs(node)]
    return any(last_step.get(weight, 0) > node for node, weight in uses if weight is not None)


def _weights_of(run: Run, step: NextStep) -> str:
    has_frozen = any(not run.notes.weights[weight].trainable for weight in step.weights)
    condition = " if p.requires_grad" if has_frozen else ""
    return f'[p for group in {step.optimizer}.param_groups for p in group["params"]{condition}]'
