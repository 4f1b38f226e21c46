"""Finds the parameters that get gradients and never change, where the program shows that they were meant to.

That alone is no fault: a fixed model gets gradients too, when an input or another model is trained through it.
"""

from collections.abc import Iterator

from workbench.findings.context import Context
from workbench.findings.kinds.untrained.finding import Untrained
from workbench.findings.kinds.untrained.left_out import left_out
from workbench.findings.kinds.untrained.rebuilt import rebuilt_layers
from workbench.findings.kinds.untrained.steps import idle_optimizers


def find(context: Context) -> Iterator[Untrained]:
    rebuilt = list(rebuilt_layers(context))
    yield from rebuilt
    attributes = {finding.name.removeprefix("self.") for finding in rebuilt}
    records = context.run.notes.weights
    unchanged = {weight for weight in never_updated(context) if attributes.isdisjoint(records[weight].name.split("."))}
    if unchanged:
        yield from idle_optimizers(context, unchanged)
        yield from left_out(context, unchanged)


def never_updated(context: Context) -> set[int]:
    """Return the weights with a name into which a backward has put a gradient, and which then stayed as they were."""
    training, records = context.run.training, context.run.notes.weights
    if not training.was_seen_whole or not len(training.backwards):
        return set()
    if context.run.notes.outcome == "interrupted" and len(training.backwards) == 1:
        return set()  # the first step was still to come
    updated_names = set(context.run.weight_names(training.updated))
    return {
        weight
        for weight, record in enumerate(records)
        if record.name and record.name not in updated_names
        if record.first_gradient or (record.behind and record.has_gradient)
    }
