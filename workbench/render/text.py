"""The answer as plain text, which has to stand alone in a terminal or a log."""

import re

from workbench.render.card import Answer, Card, plain

MOST_CARDS = 10
_WIDEST_CODE = 100
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def as_text(answer: Answer) -> str:
    blocks = [card_as_text(card) for card in answer.cards[:MOST_CARDS]]
    blocks += [card.headline for card in answer.cards[MOST_CARDS:]]
    blocks.append("\n".join([answer.summary, *(f"Note: {note}" for note in answer.notes), *answer.errors]))
    return printable("\n\n".join(blocks))


def printable(text: str) -> str:
    """A trace from elsewhere must not be able to send escape sequences to a terminal."""
    return _CONTROL.sub("\ufffd", plain(text))


def card_as_text(card: Card) -> str:
    widths = [max(len(getattr(row, column)) for row in card.rows) for column in ("label", "when", "place")]
    lines = [card.headline, *filter(None, [card.facts]), ""]
    for number, row in enumerate(card.rows, 1):
        cells = (
            cell.ljust(width) for cell, width in zip((row.label, row.when, row.place), widths, strict=True) if width
        )
        start = f"  {number} {'  '.join(cells)}  "
        code = row.code if len(row.code) <= _WIDEST_CODE else row.code[: _WIDEST_CODE - 1] + "…"
        lines.append((start + (code or row.remark)).rstrip())
        if code and row.remark:
            lines.append(f"{' ' * len(start)}({row.remark})")
    lines += ["", card.cause, *card.gaps]
    for position, offer in enumerate(card.offers):
        lines += ["", f"{'Or' if position else 'Repair'}: {offer.title} {offer.effect}"]
        for hunk in offer.hunks:
            lines += [f"  {hunk.place}", *(f"  {sign} {line}" for sign, line in hunk.lines)]
    if card.advice:
        lines += ["", card.advice]
    return printable("\n".join(lines))
