"""What the recorder tells of a run that is still going. None of this is stored in a trace."""

from enum import Enum, auto
from typing import NamedTuple

from workbench.trace.records import Layout


class Phase(Enum):
    """A kind of point at which the program can be held."""

    ITERATION = auto()
    """An iteration of some loop is about to make its first call to torch."""
    FORWARD = auto()
    """A backward is about to run."""
    BACKWARD = auto()
    """A backward has returned."""
    WRITE = auto()
    """A tensor that a live graph has saved is about to change."""
    STEP = auto()
    """An optimizer has updated one group of parameters."""


class ThreatenedSave(NamedTuple):
    """What a write is about to change, and the live graph that has saved it."""

    names: list[str]
    node: int
    """One of the operations that saved it."""
    holders: list[str]
    """The variables that keep that operation alive."""


class Statistics(NamedTuple):
    """A summary of a tensor's values. The first four are of its finite values only."""

    minimum: float
    mean: float
    maximum: float
    norm: float
    not_finite: int


class Reading(NamedTuple):
    """A tensor as it is at one moment."""

    name: str
    layout: Layout
    version: int | None
    """None for an inference tensor."""
    statistics: Statistics | None
    """None if the values cannot be read."""


class Readings(NamedTuple):
    shown: list[Reading]
    left_out: int
    """How many more tensors matched the search."""
