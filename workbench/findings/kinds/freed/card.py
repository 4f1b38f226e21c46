"""The card of a backward through a graph that was already freed."""

from workbench.analysis.events import node_event
from workbench.findings.card import Card, Row
from workbench.findings.context import Context
from workbench.findings.finding import Finding
from workbench.findings.kinds.freed.find import Freed
from workbench.findings.kinds.freed.unwatched import describe_unwatched
from workbench.findings.shared.carry import card as carry_card
from workbench.findings.shared.carry.leftover import tell_of_leftover
from workbench.findings.shared.unexplained import saving_gaps, unexplained_card
from workbench.findings.words import count, quoted, quoted_or

_HEADLINE = "Two backwards go through the same operations."
_ONLY_ONCE = "A backward throws away the tensors that were kept for it, so each operation can take only one backward."
_USUAL_REPAIR = "Add the losses and call backward once, or run the forward pass again for the second backward."
_CAPTION = "Backward follows the orange path back to ◆, whose saved tensors an earlier backward has freed."


def describe(context: Context, finding: Finding) -> Card:
    if not isinstance(finding, Freed):
        return unexplained_card(context, finding, _HEADLINE)
    if context.run.notes.unwatched:
        return describe_unwatched(context, finding)
    carry = finding.carry
    card = Card(
        headline=f"Two backwards go through {quoted(finding.name)}, and only one can." if finding.name else _HEADLINE,
        rows=_rows(context, finding),
        cause=_ONLY_ONCE,
        details=[f"{count(len(finding.conflicts), 'operation')} freed"],
        gaps=saving_gaps(context, finding.saved.time),
        usual_repair=_USUAL_REPAIR,
        highlight=carry_card.highlight(context, carry, _CAPTION),
    )
    if carry:
        card.headline = carry_card.headline(carry)
        card.cause = f"{carry_card.cause(carry)} {_ONLY_ONCE}"
        card.usual_repair = carry_card.usual_repair(carry)
    if operation := context.trace.operation_of(finding.saved.time):
        card.details.append(f"backward stopped at {quoted(operation)}")
    if not finding.writes:
        card.gaps.append("The first backward ran while nothing was being recorded.")
    tell_of_leftover(context, finding, card)
    return card


def _rows(context: Context, finding: Freed) -> list[Row]:
    phrases = context.phrases
    rows = [phrases.row("saved", finding.saved, f"{phrases.operation(finding.saved.time)} keeps tensors for backward")]
    rows += [phrases.row("freed", freeing, "uses them, and throws them away") for freeing in finding.writes]
    if finding.carry:
        rows.append(carry_card.row(context, finding.carry))
    elif finding.entry:
        remark = f"uses {quoted_or(finding.name, 'a tensor')}, which was computed by the same operations"
        rows.append(phrases.row("shared", node_event(context.trace, finding.entry.consumer), remark))
    rows.append(phrases.row("failed", finding.backward, "needs them again"))
    return rows
