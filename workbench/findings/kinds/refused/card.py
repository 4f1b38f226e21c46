"""The card of an in-place write that autograd forbids."""

from typing import NamedTuple

from workbench.findings.card import Card, Row
from workbench.findings.context import Context
from workbench.findings.kinds.refused.find import Refused
from workbench.findings.words import named, quoted_or


class _Reason(NamedTuple):
    what: str
    why: str


_LEAF = (
    "Gradients are computed for this tensor itself (PyTorch calls it a leaf), "
    "so it has to stay as it is while autograd is recording."
)
_REASONS = {
    "leaf": _Reason("it requires a gradient", _LEAF),
    "leaf_view": _Reason(
        "it is a part of a tensor that requires a gradient",
        "It shares its memory with a tensor for which gradients are computed (PyTorch calls that a view of a leaf). "
        "That tensor has to stay as it is while autograd is recording.",
    ),
    "multi_view": _Reason(
        "it is one of several pieces that one call returned",
        "The pieces from split, chunk and unbind are views of one tensor. "
        "Autograd treats them as one operation, and cannot follow a write to a single piece.",
    ),
    "no_grad_view": _Reason(
        "it is a view that was made under no_grad",
        "The view was made while autograd was off, and is written to while it is on. "
        "PyTorch cannot tell whether you want the write to be part of the gradient.",
    ),
    "function_view": _Reason(
        "it is a view that a custom function returned",
        "After a write to it, autograd would skip the custom function's own backward.",
    ),
    "inference": _Reason(
        "it was made in inference mode",
        "PyTorch keeps no record of changes to such a tensor, so it allows them only in that mode.",
    ),
}
_USUAL_REPAIR = "Write under no_grad if it is an update, or to a clone if it is part of the forward pass."


def describe(context: Context, finding: Refused) -> Card:
    reason = _REASONS[finding.refusal.reason]
    subject = quoted_or(finding.name, "The tensor")
    details = [f"{quoted_or(finding.name, 'the tensor')} is {context.phrases.layout(finding.refusal.layout)}"]
    if len(finding.names) > 1:
        details.append(f"it shares its memory with {named(finding.names[1:3])}")
    made = _making_rows(context, finding)
    return Card(
        headline=f"{subject} may not be changed in place, because {reason.what}.",
        rows=[*made, *_writing_rows(context, finding)],
        cause=reason.why,
        details=details,
        gaps=[] if made else ["The line that made it was not seen."],
        usual_repair=_USUAL_REPAIR,
    )


def _making_rows(context: Context, finding: Refused) -> list[Row]:
    if finding.saved:
        return [context.phrases.row("made", finding.saved)]
    if finding.definition:
        line = (finding.definition.code.index, finding.definition.statement.lineno)
        return [context.phrases.source_row("made", "", line, "")]
    return []


def _writing_rows(context: Context, finding: Refused) -> list[Row]:
    phrases = context.phrases
    if finding.backward is None:
        write = finding.writes[0]
        return [phrases.row("refused", write, f"{phrases.writer(write)} would change it")]
    rows = [phrases.row("changed", write, f"by {phrases.writer(write)}") for write in finding.writes]
    return [*rows, phrases.row("refused", finding.backward, "PyTorch objects only here, at its next use")]
