"""The sentences that the cards of `stale` and `silent` findings share."""

from workbench.analysis.events import Event
from workbench.findings.card import Card, Row
from workbench.findings.context import Context
from workbench.findings.shared.carry import card as carry_card
from workbench.findings.shared.changes.finding import Changed, Occasion
from workbench.findings.shared.unexplained import saving_gaps
from workbench.findings.words import capitalized, count, listed, named, quoted, quoted_or

_MOST_WRITES = 6

_CAUSES = {
    Occasion.STEP: "Backward needs the weights as the forward pass saw them, but they were updated in between.",
    Occasion.FORWARD: "An in-place operation overwrites a tensor's values. An earlier operation had kept this tensor "
    "to compute its gradient from, and now those values are gone.",
    Occasion.REFILL: "The same tensor was filled with new values while an earlier use of it still waited for backward.",
    Occasion.BACKWARD: "One backward changed a saved tensor in place, and a later backward needs it as it was.",
    Occasion.BROADCAST: "DistributedDataParallel overwrites its buffers before each forward pass. "
    "Here two forward passes share one backward, so the second overwrote what the first had kept.",
    Occasion.UNKNOWN: "The cause was not seen.",
}
_USUAL_REPAIRS = {
    Occasion.STEP: "Change the weights after the backward, or run the forward pass again after the change.",
    Occasion.FORWARD: "Use the form of the operation that makes a new tensor, or clone the tensor before writing to it.",
    Occasion.REFILL: "Clone the tensor where it is used, or make a new one each time.",
    Occasion.BACKWARD: "Compute a new tensor in backward rather than changing the saved one.",
    Occasion.BROADCAST: "Turn the broadcast of buffers off, or join the two forward passes into one.",
    Occasion.UNKNOWN: "",
}


def card_up_to_backward(context: Context, finding: Changed, caption: str) -> Card:
    """Return a card that lacks only the row of the backward, which each of the two kinds tells in its own way."""
    carry = finding.carry
    rows = [context.phrases.row("saved", finding.saved, _why_saved(context, finding))]
    if carry:
        rows.append(carry_card.row(context, carry))
    rows += [write_row(context, write) for write in finding.writes[:_MOST_WRITES]]
    return Card(
        headline=carry_card.headline(carry) if carry else _headline(context, finding),
        rows=rows,
        cause=f"{carry_card.cause(carry)} {_changed_since(context, finding)}" if carry else _CAUSES[finding.occasion],
        details=_details(context, finding),
        gaps=_gaps(context, finding),
        usual_repair=carry_card.usual_repair(carry) if carry else _USUAL_REPAIRS[finding.occasion],
        highlight=carry_card.highlight(context, carry, caption),
    )


def write_row(context: Context, write: Event) -> Row:
    remark = f"by {context.phrases.writer(write)}"
    if write.count > 1:
        remark += f", {count(write.count, 'time')}"
    return context.phrases.row("changed", write, remark)


def _headline(context: Context, finding: Changed) -> str:
    subject = capitalized(_subject(context, finding))
    if not finding.write.was_seen:
        return f"{subject} was changed while backward still needed its old values."
    writer = context.phrases.writer(finding.write)
    if finding.occasion is Occasion.STEP:
        return f"{capitalized(writer)} changes {_subject(context, finding)} between a forward pass and its backward."
    writer = writer.partition(", ")[0]
    return f"{subject} was changed by {writer} while backward still needed its old values."


def _subject(context: Context, finding: Changed) -> str:
    role = "the result" if finding.conflict.slot == "result" else "an input"
    return quoted_or(finding.name, f"{role} of {context.phrases.operation(finding.conflict.node)}")


def _kept(finding: Changed) -> str:
    """Return what the saving operation kept, for a sentence whose subject is that operation."""
    if finding.conflict.slot == "result":
        return "its result"
    if finding.carry and finding.is_weight:
        return "its weights"  # the weight is not to blame, so its name is left to the details
    tensor = quoted_or(finding.name, "its input")
    return f"a view of {tensor}" if finding.conflict.is_view and not finding.is_weight else tensor


def _why_saved(context: Context, finding: Changed) -> str:
    conflict = finding.conflict
    keeps = f"{context.phrases.operation(conflict.node)} keeps {_kept(finding)}"
    if not conflict.needed_by:
        return f"{keeps}, though no gradient here is computed from it"
    return f"{keeps} to compute its gradient"


def _changed_since(context: Context, finding: Changed) -> str:
    what = "the weights that it used" if finding.is_weight else _subject(context, finding)
    writer = context.phrases.writer(finding.write) if finding.write.was_seen else "something"
    return f"{capitalized(context.phrases.operation(finding.conflict.node))} there needs {what}, which {writer} has changed since."


def _details(context: Context, finding: Changed) -> list[str]:
    conflict = finding.conflict
    layout = context.run.notes.weights[conflict.weight].layout if finding.is_weight else conflict.layout
    tensor = quoted_or(_without_second_name(finding, finding.name), "the tensor")
    if conflict.is_view and not finding.is_weight:
        tensor = f"the view of {tensor}"
    details = [f"{tensor} is {context.phrases.layout(layout)}"] if layout is not None else []
    if operation := context.trace.operation_of(conflict.node):
        details.append(f"saved by {quoted(operation)}")
    if len(finding.conflicts) > 1:
        details.append(f"{len(finding.conflicts):,} saved tensors are affected")
    if others := finding.names[len(finding.own_names) :]:
        details.append(_also_changed([_without_second_name(finding, name) for name in others]))
    return details


def _without_second_name(finding: Changed, name: str) -> str:
    """Return `self.lstm.weight` for `model.lstm.weight`, if the card calls `model.hidden` by the name `self.hidden`."""
    if finding.carry is None:
        return name
    elsewhere, _, attribute = finding.carry.name.partition(".")
    on_the_card, _, its_attribute = carry_card.name_of(finding.carry).partition(".")
    is_same_object = bool(its_attribute) and attribute.partition("[")[0] == its_attribute
    return on_the_card + name.removeprefix(elsewhere) if is_same_object and name.startswith(f"{elsewhere}.") else name


def _also_changed(names: list[str]) -> str:
    modules = {name.rpartition(".")[0] for name in names}
    if len(names) > 1 and len(modules) == 1 and (module := modules.pop()):
        return f"{len(names)} more tensors of {quoted(module)} changed too"
    return f"{named(names, 2)} changed too"


def _gaps(context: Context, finding: Changed) -> list[str]:
    place = context.phrases.place
    gaps = saving_gaps(context, finding.conflict.node)
    if finding.other_saves:
        gaps.append(f"It was also saved at {listed([place(save.site) for save in finding.other_saves], 4)}.")
    if untold := finding.writes[_MOST_WRITES:]:
        gaps.append(f"It was also changed at {listed([place(write.site) for write in untold], 20)}.")
    if not all(write.was_seen for write in finding.writes):
        gaps.append(
            "Lines were not being traced at the time, so the change is only placed between two that are known."
            if finding.conflict.route == "numpy"
            else "A write was not seen. It came from a compiled region, C++, another thread or code that was not being watched."
        )
    if finding.name and finding.name_is_from_source:
        gaps.append("The tensor's name was read from the source.")
    return gaps
