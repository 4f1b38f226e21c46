"""The card of a gradient that is not finite."""

from workbench.diagnose.fault import Fault
from workbench.render.card import Card
from workbench.render.wording.cards.parts import CAUSES
from workbench.render.wording.phrases import Phrases, listed, named
from workbench.trace.records import forward_name


def card(phrases: Phrases, fault: Fault) -> Card:
    record = fault.non_finite
    assert record is not None and fault.backward is not None
    whose = f"of {named(fault.names, 1 if len(fault.names) > 2 else 2)} " if fault.names else ""
    headline = f"The gradient {whose}is not finite."
    reached = phrases.row("reached", fault.backward, "the first backward with a NaN or infinite gradient")
    if fault.saved is None:
        gap = "The formula that caused it was not seen, because nodes were not being watched yet. Run again with --nan."
        return Card(headline, "", [reached], CAUSES["unknown"], gaps=[gap])
    operation = phrases.trace.operation_of(fault.saved.time)
    inputs = listed([f"{_operand(slot)} was {values}" for slot, values in record.inputs], 4)
    rows = [phrases.row("made", fault.saved, f"{operation} gave {record.produced}"), reached]
    function = forward_name(operation).lower()
    cause = (
        f"The derivative of {function} is not finite where {inputs}."
        if inputs
        else f"{operation} made it from finite values."
    )
    if not record.forward_was_finite:
        cause = f"The forward pass was not finite to begin with: {inputs}. Where that began was not seen."
    later = record.backward != fault.backward.time
    gaps = ["The formula was seen in the next backward that went wrong."] if later else []
    return Card(headline, "", rows, cause, gaps=gaps)


def _operand(slot: str) -> str:
    return {"self": "its input", "other": "its second input", "result": "its result"}.get(slot, f"its {slot}")
