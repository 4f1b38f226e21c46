"""The card of a backward through a graph that was already freed."""

from workbench.diagnose.fault import Event, Fault
from workbench.render.card import Card
from workbench.render.wording.cards.parts import carry_rows, cause_of, saving_gaps, subject_of, unexplained
from workbench.render.wording.phrases import Phrases, count


def card(phrases: Phrases, fault: Fault) -> Card:
    headline = "Backward reached a graph that an earlier backward had freed."
    if not fault.conflicts or fault.saved is None or fault.backward is None:
        return unexplained(phrases, fault, headline)
    if fault.names:
        headline = f"{subject_of(fault)} led backward into a graph that an earlier backward had freed."
    operation = phrases.trace.operation_of(fault.saved.time)
    rows = [phrases.row("saved", fault.saved, f"{operation} kept tensors for backward")]
    rows += [phrases.row("freed", write, "this backward let them go") for write in fault.writes]
    rows += carry_rows(phrases, fault)
    if fault.entry and not fault.carry:
        entry = Event(phrases.trace.site_of(fault.entry[0]), fault.entry[0])
        rows.append(phrases.row("shared", entry, "leads into the same graph"))
    rows.append(phrases.row("failed", fault.backward, "needed them again"))
    gaps = saving_gaps(phrases, fault)
    if not fault.writes:
        gaps.append("The backward that freed it ran while nothing was being recorded.")
    return Card(headline, count(len(fault.conflicts), "freed operation"), rows, cause_of(phrases, fault), gaps=gaps)
