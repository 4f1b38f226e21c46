"""What is known about a carried graph."""

from dataclasses import dataclass
from enum import Enum, auto

from workbench.analysis.edges import Edge
from workbench.analysis.events import Event
from workbench.findings.finding import Finding
from workbench.source.stores import Store
from workbench.trace.records import Holder


class Pattern(Enum):
    """What the program does with the carried value."""

    STATE = auto()  # each iteration replaces it by a value computed from it
    STORED = auto()  # it is put into a container, and read from there as data
    COLLECTED = auto()  # it is put into a container that is used as a whole, and never emptied
    TOTAL = auto()  # it is a running sum that is never reset
    REUSED = auto()  # it is computed once, and used by every iteration
    EARLY = auto()  # it is computed for the next iteration, before this one's step
    DEFERRED = auto()  # its backward waits while later iterations change the weights


@dataclass
class Carry:
    pattern: Pattern
    loop: int
    crossings: list[Edge]
    """The edges from a later iteration into an earlier one, in the order in which they were made."""
    read: Event
    """Where the later iteration first used the value."""
    holders: list[tuple[Holder, ...]]
    """For each tensor that was carried, its names."""
    name: str
    store: Store | None
    """The statement that kept the value."""

    @property
    def producer(self) -> int:
        """The node of the carried tensor."""
        return self.crossings[0].producer


@dataclass(kw_only=True)
class BackwardFinding(Finding):
    """A finding about a backward that reached an operation which it could not use any more."""

    saved: Event
    backward: Event
    carry: Carry | None = None
