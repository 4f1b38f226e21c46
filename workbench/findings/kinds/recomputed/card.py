"""The card of a checkpoint whose second run differed from its first."""

from workbench.findings.card import Card, Highlight, Row
from workbench.findings.context import Context
from workbench.findings.kinds.recomputed.find import Recomputed

_CAUSE = (
    "A checkpoint saves memory by forgetting what its function computed, and running the function again during "
    "backward. Both runs have to do the same. They do not if the function reads something that has changed in between, "
    "such as an attribute, a cache or a loop variable, or if it draws random numbers outside torch."
)


def describe(context: Context, finding: Recomputed) -> Card:
    phrases, failure = context.phrases, finding.failure
    rows = []
    if finding.origin:
        line = (finding.origin.source, finding.origin.line)
        when = phrases.when(finding.origin.time)
        rows.append(Row("called", when, phrases.line(*line), phrases.code(*line), "the first run", line=line))
    if finding.saved and failure.before:
        remark = f"{phrases.operation(finding.saved.time)} keeps a tensor that is {failure.before}"
        rows.append(phrases.row("saved", finding.saved, remark))
    difference = f"that tensor is {failure.after}" if failure.after else "another number of tensors is kept"
    rows.append(phrases.row("failed", finding.backward, f"in the second run, {difference}"))
    return Card(
        headline="The checkpointed function does something else when backward runs it again.",
        rows=rows,
        cause=_CAUSE,
        gaps=["What made the two runs differ was not seen."],
        usual_repair="Pass whatever may change to the function as an argument, and let it change nothing outside itself.",
        highlight=Highlight("The second run of the checkpoint differs from the first at ◆."),
    )
