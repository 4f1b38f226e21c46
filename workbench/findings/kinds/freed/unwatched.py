"""The card of a second backward in a cell that nobody recorded."""

from workbench.findings.card import Card
from workbench.findings.context import Context
from workbench.findings.kinds.freed.find import Freed
from workbench.findings.shared.unwatched import holder_rows, unseen_row
from workbench.findings.words import quoted

_CAUSE = (
    "A backward throws away the tensors that were kept for it, so each operation can take only one backward. "
    "Look for a tensor that is kept with its graph from an earlier iteration, or for two losses that share a computation."
)
_GAP = "The cell was not being recorded, so the line of the operation and that of the first backward are not known."


def describe_unwatched(context: Context, finding: Freed) -> Card:
    node = finding.saved.time
    headline = "Two backwards go through the same operations."
    if finding.name:
        headline = f"{quoted(finding.name)} still holds a graph that an earlier backward had already used."
    rows = [
        unseen_row("saved", f"{context.phrases.operation(node)} keeps tensors for backward"),
        unseen_row("freed", "an earlier backward uses them, and throws them away"),
        *holder_rows(finding.names),
        context.phrases.row("failed", finding.backward, "needs them again"),
    ]
    details = [f"the oldest freed operation is {quoted(context.trace.operation_of(node))}"]
    return Card(headline, rows, _CAUSE, details, [_GAP])
