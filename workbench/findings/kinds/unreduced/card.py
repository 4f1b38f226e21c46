"""The card of "Expected to have finished reduction"."""

from workbench.findings.card import Card, Highlight
from workbench.findings.context import Context
from workbench.findings.kinds.unreduced.find import Unreduced
from workbench.findings.shared.learning.parts import subject
from workbench.findings.words import capitalized, named

_CAUSE = (
    "DistributedDataParallel averages the gradients of all processes, and waits until every parameter has one. "
    "A parameter that played no part in the loss never gets one, and the next forward pass finds it still waiting."
)


def describe(context: Context, finding: Unreduced) -> Card:
    phrases = context.phrases
    part = subject(context, finding.affected)
    rows = []
    if finding.branch:
        rows.append(finding.branch.row(context, "branch", f"this decides whether {part} is used"))
    if finding.use:
        rows.append(finding.use.row(context, "used", "this did not run, or its result did not go into the loss"))
    if finding.backward:
        rows.append(phrases.row("missed", finding.backward, f"no gradient reaches {part}"))
    rows.append(phrases.row("failed", finding.failed, "PyTorch objects only here, at the next forward pass"))
    return Card(
        headline=f"{capitalized(part)} got no gradient, and DistributedDataParallel waits for one for every parameter.",
        rows=rows,
        cause=_CAUSE,
        details=[f"without a gradient: {named(finding.names)}"] if finding.names else [],
        gaps=[] if finding.affected else ["Which parameters they are was not seen."],
        usual_repair="Pass find_unused_parameters=True to DistributedDataParallel, or freeze what is never used.",
        highlight=Highlight("This backward leaves some parameters without a gradient.", events=[finding.failed]),
    )
