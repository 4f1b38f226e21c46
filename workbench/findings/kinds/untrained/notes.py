"""The remarks on parameters that get gradients and are never updated, where that may be meant."""

from collections.abc import Iterator, Sequence

from workbench.findings.context import Context
from workbench.findings.finding import Finding
from workbench.findings.kinds.untrained.find import never_updated
from workbench.findings.shared.learning.parts import subject
from workbench.trace.records import Weight


def notes(context: Context, findings: Sequence[Finding]) -> Iterator[str]:
    """If no optimizer steps, the run may not be meant to train. Then only a loop with an optimizer gets the remark."""
    records = context.run.notes.weights
    told = {weight for finding in findings for weight in finding.affected}
    weights = {weight for weight in never_updated(context) - told if records[weight].parameter}
    if not context.run.training.optimizers_in_use:
        weights = {weight for weight in weights if records[weight].optimizer and _came_again(records[weight])}
    if weights:
        yield (
            f"Backward computes gradients for {subject(context, weights)}, and no step uses them. If that part should "
            "learn, an optimizer has to hold it and step. If not, requires_grad_(False) saves the work."
        )


def _came_again(record: Weight) -> bool:
    return record.first_gradient < record.last_gradient
