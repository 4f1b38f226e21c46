"""What the notebook's outputs are given of a report."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from workbench.diagnose.fault import Fault
from workbench.graph.run import Run
from workbench.render.card import Answer
from workbench.repair.edits import Repair
from workbench.trial.plan import Plan

if TYPE_CHECKING:
    from workbench.render.scene import Scene


class Shown(NamedTuple):
    run: Run
    faults: Sequence[Fault]
    answer: Answer
    repairs: Sequence[Sequence[Repair]]
    plan: Callable[[int, int], Plan] | None
    """Given the numbers of a finding and a repair. None if there is no program to replay."""

    def scene(self, most_columns: int = 400) -> "Scene":
        from workbench.render.scene import Scene  # the text report does without networkx

        return Scene(self.run, self.faults, self.answer, most_columns)
