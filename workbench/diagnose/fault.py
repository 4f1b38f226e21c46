"""What diagnosis knows about one finding, before it is put into words."""

from dataclasses import dataclass, field
from typing import Literal

from workbench.syntax.stores import Store
from workbench.trace.records import Conflict, Holder, NonFinite, Refusal
from workbench.trace.tables import NONE

Kind = Literal["stale", "silent", "freed", "refused", "leak", "nan"]

CarryCause = Literal[
    "state",  # replaced in each iteration by its own descendant
    "stored",  # put into a container, and read from there as data
    "collected",  # put into a container that is used as a whole, and never emptied
    "total",  # a running sum that is never reset
    "reused",  # computed once, and used by every iteration
    "early",  # computed for the next iteration, before this one's step
    "deferred",  # its backward waits while later iterations change the weights
]
Cause = (
    CarryCause
    | Literal[
        "step",  # weights change between a forward and its backward
        "forward",  # the write is part of the forward pass
        "buffer",  # an input or a buffer is filled again
        "backward",  # the write is inside a backward
        "broadcast",  # DistributedDataParallel overwrites a buffer
        "shared",  # two backwards go through the same nodes
        "unknown",
    ]
)


@dataclass
class Event:
    """Something that happened at one line, once or several times."""

    site: int
    time: int
    last: int = 0
    count: int = 1
    call: str = ""
    flags: int = 0
    since: int | None = None
    """Set if it was not seen: it happened after this site, and before `site`."""


@dataclass
class Carry:
    cause: CarryCause
    loop: int
    crossings: list[tuple[int, int]]
    """The edges from a later turn of the loop into an earlier one: consumer and producer, the first to be made first."""
    read: Event
    holders: list[tuple[Holder, ...]]
    """For each tensor that was carried, its names."""
    name: str
    store: Store | None

    @property
    def producer(self) -> int:
        return self.crossings[0][1]


@dataclass
class Growth:
    loop: int
    turns: int
    nodes_per_turn: float
    bytes_per_turn: float
    made: Event
    store: Store | None
    held: list[int]
    holders: list[Holder]
    loop_has_backward: bool


@dataclass
class Fault:
    kind: Kind
    time: int
    cause: Cause = "unknown"
    raised: bool = False
    names: list[str] = field(default_factory=list)
    name_is_from_source: bool = False
    other_names: list[str] = field(default_factory=list)
    """Further tensors that the same line changed."""
    conflicts: list[Conflict] = field(default_factory=list)
    """The one that is told in full comes first."""
    saved: Event | None = None
    other_saves: list[Event] = field(default_factory=list)
    saved_version: int | None = None
    writes: list[Event] = field(default_factory=list)
    """For a freed graph, the backward that freed it."""
    backward: Event | None = None
    carry: Carry | None = None
    entry: tuple[int, int] | None = None
    """For a freed graph, the edge that led back into it."""
    affected: list[int] = field(default_factory=list)
    """The weights whose gradients are wrong."""
    refusal: Refusal | None = None
    origin: tuple[int, int] | None = None
    """The source and line at which a refused write's target was made, as read from the source."""
    non_finite: NonFinite | None = None
    growth: Growth | None = None

    @property
    def is_weight(self) -> bool:
        return bool(self.conflicts) and self.conflicts[0].weight != NONE
