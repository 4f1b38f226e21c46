"""Puts the cells that a repair edits into the notebook, and says what to run."""

import time
from collections.abc import Callable, Collection, Sequence

from workbench.explanation import Explanation
from workbench.explorer.repairs.panel import RepairPanel
from workbench.findings.words import listed
from workbench.hosts.cells import Cells, running_shell
from workbench.repair.rebuilding import CellToRun, Notebook, spoiled_variables
from workbench.replay.dependencies import code_of
from workbench.replay.origin import Origin
from workbench.trace.records import Source

_SECONDS_OF_A_DOUBLE_CLICK = 1.0


class Inserting:
    def __init__(self, panel: RepairPanel, explanation: Explanation, insert: Callable[[list[str]], None]) -> None:
        self._panel = panel
        self._explanation = explanation
        self._insert = insert
        self._pressed_at = -_SECONDS_OF_A_DOUBLE_CLICK
        self._names: list[str] = []
        """Those of the cells that were last inserted."""
        self._remarks: list[str] = []

    def insert(self, finding: int, repair: int) -> None:
        """Ask the browser to add the repaired cells."""
        if time.monotonic() < self._pressed_at + _SECONDS_OF_A_DOUBLE_CLICK:
            return
        explanation = self._explanation
        candidate = explanation.candidate(finding, repair)
        edited = {source: text for source, text in candidate.edited.items() if source.cell is not None}
        notebook = self._present_notebook()
        if replaced := notebook.replaced(edited):
            self._panel.say(
                f"Nothing was inserted. {replaced.by.name} has defined {replaced.name} again, so a copy of "
                f"{replaced.edited.name} would bring the old one back. If the new one needs the edit too, make it by hand."
            )
            return

        spoiled = spoiled_variables(explanation.run.trace, explanation.answer.diagnoses[finding].finding)
        cells = sorted(edited, key=lambda cell: cell.cell or 0)
        self._names = [cell.name for cell in cells]
        self._remarks = _what_to_run(notebook.steps(edited, spoiled), cells, self._trained_models())
        if len(edited) < len(candidate.edited):
            self._remarks.append("The repair also edits a file, which the other button does.")
        self._insert([edited[cell].rstrip("\n") for cell in cells])
        self._pressed_at = time.monotonic()

    def on_answer(self, how: str) -> None:
        """Tell the user what the browser did with the cells."""
        names = listed(self._names)
        if how == "inserted" and len(self._names) == 1:
            outcome = f"The repaired form of {names} is in a new cell below."
        elif how == "inserted":
            outcome = f"The repaired forms of {names} are in {len(self._names)} new cells below."
        elif how == "copied":
            outcome = f"This front end does not let a widget add a cell, so the repaired {names} is on your clipboard."
        else:
            outcome = "This front end does not let a widget add a cell. Make the edit shown above by hand."
        self._panel.say("\n".join([outcome, *self._remarks]))

    def _present_notebook(self) -> Notebook:
        """Return the notebook with the cells that have run since the check, which may have replaced earlier ones."""
        present = Origin.of_cells(Cells(running_shell()))
        assert present is not None
        assert self._explanation.origin is not None
        return Notebook(present, checked=self._explanation.origin.cells[-1])

    def _trained_models(self) -> set[str]:
        weights = self._explanation.run.notes.weights
        return {weight.holder.root for weight in weights if weight.trainable and weight.holder}


def _what_to_run(steps: Sequence[CellToRun], edited: Collection[Source], models: set[str]) -> list[str]:
    if len(steps) == 1:
        return []
    repaired = {code_of(cell): cell for cell in edited}
    lines = ["Then run these in this order, as they now stand in your notebook:"]
    for number, step in enumerate(steps, 1):
        if original := repaired.get(code_of(step.cell)):
            what = f"the repaired {original.name}"
        elif step is steps[-1]:
            what = f"{step.cell.name}, the cell that was checked"
        else:
            what = f"{step.cell.name}, which makes {listed(step.makes)}"
        lines.append(f"  {number}. {what}")
    if rebuilt := [name for step in steps for name in step.makes if name in models]:
        lines.append(
            f"That builds {listed(rebuilt)} anew, so the training so far is lost. "
            "Mind any cell that would then save over a checkpoint."
        )
    return lines
