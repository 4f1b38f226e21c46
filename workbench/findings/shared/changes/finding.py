"""What is known about a saved tensor that changed."""

from dataclasses import dataclass, field
from enum import Enum, auto

from workbench.analysis.events import Event
from workbench.findings.shared.carry.carry import BackwardFinding, Pattern
from workbench.trace.records import Conflict
from workbench.trace.tables import NONE


class Occasion(Enum):
    """When the write happened."""

    STEP = auto()  # weights were updated between a forward pass and its backward
    FORWARD = auto()  # as a part of the forward pass
    REFILL = auto()  # an input or a buffer was filled again
    BACKWARD = auto()  # inside another backward
    BROADCAST = auto()  # DistributedDataParallel overwrote a buffer
    UNKNOWN = auto()


@dataclass(kw_only=True)
class Changed(BackwardFinding):
    """All the conflicts of one kind that go back to the same writing line."""

    occasion: Occasion
    own_names: list[str]
    """The names of the tensor that is told in full. `names` goes on with the others that the same line changed."""
    name_is_from_source: bool
    other_saves: list[Event] = field(default_factory=list)
    first_harm: int = 0
    """The time of an earlier backward that met such a change too, when its line could not be seen."""

    @property
    def name(self) -> str:
        return self.own_names[0] if self.own_names else ""

    @property
    def conflict(self) -> Conflict:
        """The conflict that is told in full."""
        return self.conflicts[0]

    @property
    def write(self) -> Event:
        """The first write after the save."""
        return self.writes[0]

    @property
    def is_weight(self) -> bool:
        return self.conflict.weight != NONE

    @property
    def carries_on(self) -> bool:
        """Whether the graph is one that an earlier iteration has finished with, and not one whose backward is put off."""
        return self.carry is not None and self.carry.pattern is not Pattern.DEFERRED

    @property
    def copies_give_true_gradients(self) -> bool:
        """That is so unless the tensor was never saved through autograd."""
        return self.conflict.route not in ("ctx", "checkpoint", "hooks")
