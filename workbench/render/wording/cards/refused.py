"""The card of an in-place write that autograd forbids."""

from workbench.diagnose.fault import Fault
from workbench.render.card import Card
from workbench.render.wording.cards.parts import CALLS, subject_of, write_row
from workbench.render.wording.phrases import Phrases, named

_REFUSALS = {
    "leaf": ("is a leaf that requires a gradient", "Autograd needs a leaf's value to stay the start of the graph."),
    "leaf_view": ("is a view of a leaf that requires a gradient", "Writing to the view would write to the leaf."),
    "multi_view": (
        "is one of several views that one call returned",
        "The results of split, chunk and unbind share one node, which autograd cannot rewrite for one of them.",
    ),
    "no_grad_view": (
        "is a view that was made without gradient tracking",
        "The view was made under no_grad and written to outside of it, so it is unclear whether to track the write.",
    ),
    "function_view": (
        "is a view that a custom function returned",
        "Writing to it would replace the custom function's backward.",
    ),
    "inference": (
        "was made in inference mode",
        "Such a tensor has no version counter, so it may change only in that mode.",
    ),
}


def card(phrases: Phrases, fault: Fault) -> Card:
    refusal = fault.refusal
    assert refusal is not None
    what, why = _REFUSALS[refusal.reason]
    label = {"leaf": "a leaf", "inference": "made"}.get(refusal.reason, "a view")
    rows = [phrases.row(label, fault.saved, "it became one here")] if fault.saved else []
    if fault.origin:
        rows.append(phrases.source_row("a leaf" if "leaf" in refusal.reason else label, "", fault.origin, ""))
    if fault.backward:
        rows += [
            *(write_row(phrases, write) for write in fault.writes),
            phrases.row("refused", fault.backward, "at its next use"),
        ]
    else:
        rows.append(phrases.row("refused", fault.writes[0], CALLS.get(refusal.call, refusal.call)))
    if len(fault.names) > 1:
        why += f" It shares its memory with {named(fault.names[1:3])}."
    gaps = [] if fault.saved or fault.origin else ["Where it became one was not seen."]
    headline = f"{subject_of(fault, 'The target')} {what}, so it may not be changed in place."
    return Card(headline, phrases.layout(refusal.layout), rows, why, gaps=gaps)
