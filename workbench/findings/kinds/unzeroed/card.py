"""The card of gradients that are not cleared between two steps."""

from workbench.analysis.events import moment_event
from workbench.findings.card import Card, Highlight
from workbench.findings.context import Context
from workbench.findings.kinds.unzeroed.find import Unzeroed
from workbench.findings.shared.learning.parts import subject
from workbench.findings.words import named

_CAUSE = (
    "Backward does not replace a gradient: it adds to what is there. Unless the gradients are cleared, each step also "
    "repeats the steps before it, and training overshoots."
)


def describe(context: Context, finding: Unzeroed) -> Card:
    phrases, reuse = context.phrases, finding.reuse
    earlier, update = moment_event(reuse.earlier), moment_event(reuse.update)
    how = "Set each .grad to None" if reuse.by_hand else "Call the optimizer's zero_grad()"
    return Card(
        headline=f"The gradients of {subject(context, finding.affected)} are not cleared between two steps.",
        rows=[
            phrases.row("used", earlier, "this step uses the gradients, and they stay in place"),
            phrases.row("added", finding.backward, "new gradients are added to the old ones"),
            phrases.row("reused", update, "this step uses the sum"),
        ],
        cause=_CAUSE,
        details=[f"seen for {named(finding.names)}"] if finding.names else [],
        usual_repair=f"{how} once for every step.",
        highlight=Highlight("This step uses gradients that the step before it has used.", events=[earlier, update]),
    )
