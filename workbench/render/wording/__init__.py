"""Every sentence of a report, once."""

from collections.abc import Sequence

from workbench.diagnose.fault import Fault
from workbench.graph.run import Run
from workbench.render.card import Answer
from workbench.render.wording import repairs, summary
from workbench.render.wording.cards import card_of
from workbench.render.wording.phrases import Phrases
from workbench.repair.edits import Repair


def answer(run: Run, found: Sequence[Fault], offered: Sequence[Sequence[Repair]]) -> Answer:
    phrases = Phrases(run)
    cards = [card_of(phrases, fault) for fault in found]
    for card, fault, its_repairs in zip(cards, found, offered, strict=True):
        card.offers = [repairs.offer(phrases, fault, repair) for repair in its_repairs]
        card.advice = repairs.advice(fault, its_repairs)
    errors = [summary.own_error(gap.detail) for gap in run.notes.gaps if gap.reason == "fault"]
    return Answer(cards, summary.checked(run, len(cards)), summary.notes(phrases), errors)
