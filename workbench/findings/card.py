"""A finding in words, before it is laid out as text or as HTML."""

from dataclasses import dataclass, field
from typing import NamedTuple

from workbench.analysis.edges import Edge
from workbench.analysis.events import Event


class StackEntry(NamedTuple):
    """One entry of a call stack."""

    place: str
    function: str
    code: str


class Inside(NamedTuple):
    """The line of an installed package at which an event happened, below the user's own."""

    package: str
    place: str
    code: str


@dataclass
class Row:
    """One event, with the user's line. `Phrases.row` makes one."""

    label: str
    when: str
    place: str
    code: str
    remark: str = ""
    stack: list[StackEntry] = field(default_factory=list)
    line: tuple[int, int] | None = None
    """The source and line at which the picture shows this row's number."""
    inside: Inside | None = None


class CarriedEdge(NamedTuple):
    """An edge from one iteration into an earlier one, and the name to write beside it."""

    edge: Edge
    name: str


@dataclass
class Highlight:
    """What the picture marks, besides the operation, writes and backward of the finding itself."""

    caption: str = ""
    """What the explorer says at the moment of the fault, in place of the headline. ◆ is the operation concerned."""
    nodes: list[int] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    carried: CarriedEdge | None = None


@dataclass
class Card:
    """Any of the sentences may hold the user's own text, marked by `words.quoted`."""

    headline: str
    """One sentence about what the user has to change."""
    rows: list[Row]
    """The events, in the order in which they happened."""
    cause: str
    """Why that is a fault, in words for a beginner."""
    details: list[str] = field(default_factory=list)
    """Shapes, versions and PyTorch's own names, for those who search by them."""
    gaps: list[str] = field(default_factory=list)
    """What was not seen."""
    usual_repair: str = ""
    """A sentence that is shown if no edit can be offered."""
    highlight: Highlight = field(default_factory=Highlight)
