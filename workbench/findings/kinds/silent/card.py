"""The card of a saved tensor whose change PyTorch did not notice."""

from workbench.findings.card import Card
from workbench.findings.context import Context
from workbench.findings.shared.changes.card import card_up_to_backward
from workbench.findings.shared.changes.finding import Changed, Occasion
from workbench.findings.words import named

_CAPTION = "Backward follows the orange path back to ◆, and reads values that have changed since they were saved."

_WHY_UNNOTICED = {
    "data": "PyTorch does not count a write through .data, or through an alias like it",
    "numpy": "the memory is shared with NumPy or DLPack, whose writes PyTorch cannot see",
    "fused": "PyTorch does not count the writes of a fused optimizer",
    "hooks": "saved-tensor hooks turn PyTorch's check off",
    "broadcast": "the broadcast hides its write from PyTorch's check",
    "ctx": "PyTorch never checks a tensor that is kept as an attribute of ctx",
    "checkpoint": "a checkpoint runs its forward pass again on whatever values it finds",
    "statistics": "PyTorch does not count the updates of running statistics",
}


def describe(context: Context, finding: Changed) -> Card:
    card = card_up_to_backward(context, finding, _CAPTION)
    card.headline += " PyTorch did not notice, and the gradients are wrong."
    remark = "used the changed values"
    if wrong := context.run.weight_names(finding.affected):
        remark += f" for the gradients of {named(wrong)}"
    card.rows.append(context.phrases.row("read", finding.backward, remark))
    route = "broadcast" if finding.occasion is Occasion.BROADCAST else finding.conflict.route or "data"
    card.cause += f" No error was raised, because {_WHY_UNNOTICED[route]}."
    if finding.first_harm and (when := context.phrases.when(finding.first_harm)):
        card.gaps.append(f"The gradients were wrong before, at {when}. The line of that change was not seen.")
    return card
