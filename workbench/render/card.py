"""A report's content in words, before it is laid out as text or as HTML."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

_OPEN, _CLOSE = "\x02", "\x03"


def quoted(name: str) -> str:
    """Marks the user's own text within a sentence, with characters that no name has."""
    return _OPEN + name.replace(_OPEN, "").replace(_CLOSE, "") + _CLOSE


def pieces(sentence: str) -> list[tuple[str, bool]]:
    """A sentence's parts, each with whether it is the user's text."""
    return [(part, bool(index % 2)) for index, part in enumerate(re.split(f"[{_OPEN}{_CLOSE}]", sentence)) if part]


def plain(sentence: str) -> str:
    return "".join(part for part, _ in pieces(sentence))


class Call(NamedTuple):
    place: str
    function: str
    code: str


@dataclass
class Row:
    """One event in a tensor's life."""

    label: str
    when: str
    place: str
    code: str
    remark: str = ""
    stack: list[Call] = field(default_factory=list)
    line: tuple[int, int] | None = None


class Hunk(NamedTuple):
    place: str
    lines: list[tuple[str, str]]
    """Each with its sign: '-', '+' or ' '."""


@dataclass
class Offer:
    title: str
    effect: str
    hunks: list[Hunk]


@dataclass
class Card:
    headline: str
    facts: str
    rows: list[Row]
    cause: str
    advice: str = ""
    offers: list[Offer] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)


@dataclass
class Answer:
    cards: list[Card]
    summary: str
    notes: list[str]
    errors: list[str]
    """The workbench's own, with their tracebacks."""
