"""What has to run again, in the user's own kernel, for a repair to take effect.

The history holds every form that a cell has had, and cells that download or save. None of it is pasted or run. Of each
variable that has to be made again, the last cell that made it is named, which is the one that the notebook still has.
"""

import ast
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from workbench.findings.finding import Finding
from workbench.replay.dependencies import code_of
from workbench.replay.effects import Effects, closure, effects_of
from workbench.replay.origin import Origin
from workbench.source.code import parse
from workbench.trace.records import Source
from workbench.trace.tables import NONE
from workbench.trace.trace import Trace


class CellToRun(NamedTuple):
    """A cell to run."""

    cell: Source
    makes: list[str]
    """The variables for which it has to run."""


class Replaced(NamedTuple):
    """A later cell has defined again what a repair edits, so a copy of the edited one would bring the old form back."""

    name: str
    edited: Source
    by: Source


def spoiled_variables(trace: Trace, finding: Finding) -> set[str]:
    """Return the variables in which the run was seen to leave a graph, gradients or changed weights."""
    notes = trace.notes
    writes = trace.writes[trace.writes["time"] >= notes.start]
    changed = set(writes["weight"][writes["weight"] != NONE].tolist())
    names = [weight.name for index, weight in enumerate(notes.weights) if weight.has_gradient or index in changed]
    names += [use.name for use in notes.optimizer_uses if use.last_step > notes.start]
    names += [holder.name for snapshot in notes.snapshots[-1:] for _, holder in snapshot.holders]
    names += finding.names
    return {name.partition(".")[0].partition("[")[0] for name in names}


class Notebook:
    """The cells that have run by now, as seen from the checked one."""

    def __init__(self, present: Origin, checked: Source) -> None:
        self._seen_bound = present.seen_bound
        cells = effects_of(present.cells, present.seen_bound)
        self._checked = next(cell for cell in cells if cell.source == checked)
        self._makers: dict[str, Effects] = {}
        """For each variable, the last cell that gave it a value which does not come from its earlier one."""
        for cell in cells:
            made = cell.defines - cell.needs - cell.imports
            if cell.source.cell in present.failed:
                made &= present.seen_bound.get(_number(cell.source), frozenset())
            if not self._is_checked(cell.source):
                self._makers |= dict.fromkeys(made, cell)
        self._used = closure(self._checked.needs, {name: self._ingredients(name) for name in self._makers})

    def replaced(self, edited: Mapping[Source, str]) -> Replaced | None:
        """Return the first thing that the edits change, and that a later cell has since defined again."""
        for cell, text in edited.items():
            if self._is_checked(cell):
                continue
            for name in sorted(_names_changed(cell, text) & self._used & self._makers.keys()):
                maker = self._makers[name].source
                if maker.text != cell.text and _number(maker) > _number(cell):
                    return Replaced(name, cell, maker)
        return None

    def steps(self, edited: Iterable[Source], spoiled: set[str]) -> list[CellToRun]:
        """Return the edited cells, the cells that make again what is outdated or spoiled, and last the checked one."""
        steps = {cell.text: CellToRun(cell, []) for cell in edited if not self._is_checked(cell)}
        edited_cells = effects_of([step.cell for step in steps.values()], self._seen_bound)
        renewed = {name for cell in edited_cells for name in cell.defines - cell.imports}
        spoiled = spoiled | (self._checked.defines & self._checked.needs)
        waiting = self._used & self._makers.keys()
        while outdated := sorted(name for name in waiting if self._is_outdated(name, spoiled, renewed)):
            for name in outdated:
                maker = self._makers[name]
                steps.setdefault(maker.source.text, CellToRun(maker.source, [])).makes.append(name)
                renewed |= maker.defines - maker.imports - maker.constants
            waiting -= set(outdated)
        return [*self._in_order(list(steps.values())), CellToRun(self._checked.source, [])]

    def _is_outdated(self, name: str, spoiled: set[str], renewed: set[str]) -> bool:
        """A variable that another step assigns has to be made again too, or it would have an older cell's value."""
        return name in spoiled or name in renewed or not renewed.isdisjoint(self._ingredients(name))

    def _in_order(self, steps: list[CellToRun]) -> list[CellToRun]:
        """Put each cell after those that make what it reads, and otherwise keep the order in which they last ran."""
        waiting = sorted(steps, key=lambda step: _number(step.cell))
        ordered = []
        while waiting:
            ready = (step for step in waiting if not self._waits_for_any(step, waiting))
            ordered.append(next(ready, waiting[0]))
            waiting.remove(ordered[-1])
        return ordered

    def _waits_for_any(self, step: CellToRun, others: list[CellToRun]) -> bool:
        ingredients = {ingredient for name in step.makes for ingredient in self._ingredients(name)}
        return any(other is not step and not ingredients.isdisjoint(other.makes) for other in others)

    def _ingredients(self, name: str) -> set[str]:
        return self._makers[name].made_from.get(name, set())

    def _is_checked(self, cell: Source) -> bool:
        return code_of(cell) == code_of(self._checked.source)


def _names_changed(cell: Source, new_text: str) -> set[str]:
    """Return what is defined by those statements of a cell's top level that an edit changes."""
    kept = {ast.dump(statement) for statement in parse(new_text).body}
    changed = [statement for statement in parse(cell.text).body if ast.dump(statement) not in kept]
    (effects,) = effects_of([Source(cell.name, "\n".join(map(ast.unparse, changed)))], {})
    return effects.defines


def _number(cell: Source) -> int:
    return cell.cell or 0
