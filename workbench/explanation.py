"""All that is worked out from one trace: its faults, their repairs, and the words and pictures for them."""

from typing import TYPE_CHECKING

from workbench.diagnose import diagnose
from workbench.errors import WorkbenchError
from workbench.graph.run import Run
from workbench.render import wording
from workbench.render.card import plain
from workbench.repair import find_repairs
from workbench.syntax.code import Program
from workbench.trace.trace import Trace
from workbench.trial.plan import Origin, Plan, plan_for

if TYPE_CHECKING:
    from workbench.render.scene import Scene


class Explanation:
    """`faults`, `repairs` and `answer.cards` are in step with each other."""

    def __init__(self, trace: Trace, origin: Origin | None = None) -> None:
        self.run = Run(trace)
        self.origin = origin
        """None if there is no program to replay."""
        program = Program(trace)
        self.faults = diagnose(self.run, program)
        self.repairs = find_repairs(self.run, program, self.faults)
        self.answer = wording.answer(self.run, self.faults, self.repairs)

    def is_about(self, error: BaseException) -> bool:
        """Whether this is the error that the first fault caused."""
        return isinstance(error, RuntimeError) and self.run.notes.outcome == "autograd_error" and bool(self.faults)

    def cited_sources(self) -> set[int]:
        """The sources that a repair edits or a fault was read from, of which no line need have run."""
        edited = {edit.source for repairs in self.repairs for repair in repairs for edit in repair.edits()}
        stores = [part.store for fault in self.faults for part in (fault.carry, fault.growth) if part and part.store]
        origins = {fault.origin[0] for fault in self.faults if fault.origin}
        return edited | origins | {store.code.index for store in stores}

    def plan(self, finding: int, repair: int) -> Plan:
        if not 0 <= finding < len(self.faults):
            raise WorkbenchError(f"There is no finding {finding}: the report has {len(self.faults)}.")
        if not 0 <= repair < len(self.repairs[finding]):
            raise WorkbenchError(f"There is no repair {repair}: the finding has {len(self.repairs[finding])}.")
        headline = plain(self.answer.cards[finding].headline)
        return plan_for(self.run, self.origin, self.faults[finding], headline, self.repairs[finding][repair])

    def scene(self, most_columns: int = 400) -> "Scene":
        from workbench.render.scene import Scene  # the text report does without networkx

        return Scene(self.run, self.faults, self.answer, most_columns)
