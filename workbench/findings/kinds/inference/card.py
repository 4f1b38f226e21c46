"""The card of "Inference tensors cannot be saved for backward"."""

from workbench.findings.card import Card, Highlight
from workbench.findings.context import Context
from workbench.findings.kinds.inference.find import FromInference
from workbench.findings.words import quoted_or

_CAUSE = (
    "To compute its gradient, this operation has to keep the tensor. PyTorch does not track changes to a tensor that was "
    "made in inference mode, and so refuses to keep it. One that was made under no_grad can be kept."
)


def describe(context: Context, finding: FromInference) -> Card:
    rows = []
    if finding.switch:
        rows.append(context.phrases.source_row("mode", "", finding.switch.line, "inference mode begins"))
    if finding.made:
        rows.append(finding.made.row(context, "made", ""))
    rows.append(context.phrases.row("failed", finding.failed, "backward would need the tensor"))
    return Card(
        headline=f"{quoted_or(finding.name, 'A tensor')} was made in inference mode, and cannot be used in training.",
        rows=rows,
        cause=_CAUSE,
        gaps=[] if finding.made else ["The line that made it was not seen."],
        usual_repair="Make it under torch.no_grad() instead, or use its clone(). A trainer's validation may run in inference mode.",
        highlight=Highlight(events=[finding.failed]),
    )
