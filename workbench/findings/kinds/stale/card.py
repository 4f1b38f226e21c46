"""The card of a saved tensor whose change PyTorch noticed."""

from workbench.findings.card import Card
from workbench.findings.context import Context
from workbench.findings.finding import Finding
from workbench.findings.kinds.stale.unwatched import describe_unwatched
from workbench.findings.shared.carry.leftover import tell_of_leftover
from workbench.findings.shared.changes.card import card_up_to_backward
from workbench.findings.shared.changes.finding import Changed
from workbench.findings.shared.unexplained import unexplained_card

_CAPTION = "Backward follows the orange path back to ◆, whose saved tensor has changed since."


def describe(context: Context, finding: Finding) -> Card:
    if not isinstance(finding, Changed):
        return unexplained_card(context, finding, "A tensor was changed while backward still needed its old values.")
    if context.run.notes.unwatched:
        return describe_unwatched(context, finding)
    card = card_up_to_backward(context, finding, _CAPTION)
    remark = "needs the values from before the change"
    card.rows.append(context.phrases.row("failed" if finding.raised else "fails next", finding.backward, remark))
    then = "an earlier version" if finding.saved_version is None else f"version {finding.saved_version}"
    card.details.insert(1, f"saved at {then}, now at {finding.conflict.version}")
    tell_of_leftover(context, finding, card)
    return card
