"""A fault's headline, labelled lines and cause: one module for each kind, as in `diagnose`."""

from workbench.diagnose.fault import Fault
from workbench.render.card import Card
from workbench.render.wording.cards import changed, freed, leak, nan, refused
from workbench.render.wording.phrases import Phrases

_CARDS = {
    "stale": changed.card,
    "silent": changed.card,
    "freed": freed.card,
    "refused": refused.card,
    "leak": leak.card,
    "nan": nan.card,
}


def card_of(phrases: Phrases, fault: Fault) -> Card:
    return _CARDS[fault.kind](phrases, fault)
