"""The card of a changed tensor in a cell that nobody recorded."""

from workbench.findings.card import Card
from workbench.findings.context import Context
from workbench.findings.shared.changes.finding import Changed
from workbench.findings.shared.unwatched import holder_rows, holders_of, unseen_row
from workbench.findings.words import capitalized, named, quoted, quoted_or

_OF_A_WEIGHT = (
    "Backward needs the weights as the forward pass saw them. They usually change at the optimizer's step, so look for a "
    "tensor that is kept with its graph from an earlier iteration, or for a step that comes before this backward."
)
_OF_ANOTHER_TENSOR = (
    "An in-place operation overwrites a tensor's values, and an earlier operation had kept this tensor to compute its "
    "gradient from. Look for +=, an assignment to a slice, inplace=True, or a method whose name ends in an underscore."
)


def describe_unwatched(context: Context, finding: Changed) -> Card:
    conflict = finding.conflict
    operation = context.phrases.operation(conflict.node)
    is_result = conflict.slot.startswith("result")
    subject = quoted_or(finding.name, f"the result of {operation}" if is_result else f"a tensor kept by {operation}")
    kept = quoted_or(finding.name, "its result" if is_result else "a tensor")
    holders = holders_of(context.run, conflict.node, except_node=context.run.root_of(finding.time))
    holders = [name for name in holders if name not in finding.own_names]

    headline = f"{capitalized(subject)} was changed while backward still needed its old values."
    if finding.is_weight and holders:
        headline = f"{quoted(holders[0])} still holds a graph from before {subject} was changed."
    rows = [
        unseen_row("saved", f"{operation} keeps {kept} to compute its gradient"),
        unseen_row("changed", "in place, some time after that"),
        *holder_rows(holders),
        context.phrases.row("failed", finding.backward, "needs the values from before the change"),
    ]
    cause = _OF_A_WEIGHT if finding.is_weight else _OF_ANOTHER_TENSOR
    gap = "The cell was not being recorded, so the lines that saved and changed the tensor are not known."
    gaps = [gap] if finding.name else [gap, "No variable holds the tensor any more."]
    return Card(headline, rows, cause, _details(context, finding), gaps)


def _details(context: Context, finding: Changed) -> list[str]:
    conflict = finding.conflict
    layout = context.run.notes.weights[conflict.weight].layout if finding.is_weight else conflict.layout
    details = [
        f"{quoted_or(finding.name, 'the tensor')} is {context.phrases.layout(layout)}",
        f"now at version {conflict.version}",
        f"saved by {quoted(context.trace.operation_of(conflict.node))}",
    ]
    if others := finding.names[len(finding.own_names) :]:
        details.append(f"{named(others, 2)} changed too")
    return details
