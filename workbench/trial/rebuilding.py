"""Which cells have to run again, in the user's own kernel, for a repair to take effect."""

from collections.abc import Collection, Sequence

from workbench.findings.finding import Finding
from workbench.replay.dependencies import cells_needed
from workbench.replay.effects import Effects, effects_of
from workbench.replay.origin import Origin
from workbench.trace.records import Source
from workbench.trace.tables import NONE
from workbench.trace.trace import Trace


def has_spoiled_state(trace: Trace, finding: Finding) -> bool:
    """Return whether the run has left gradients, changed weights or a kept graph behind."""
    writes = trace.writes[trace.writes["time"] >= trace.notes.start]
    has_changed_weights = bool((writes["weight"] != NONE).any())
    return has_changed_weights or bool(finding.carried) or any(weight.has_gradient for weight in trace.notes.weights)


def cells_to_run_again(
    origin: Origin, edited: Collection[Source], is_spoiled: bool, names: Sequence[str]
) -> list[Source]:
    """Return the edited cells and the checked one, with those that rebuild what they would otherwise meet.

    `names` are those of the tensor at fault, which is built again even if nothing else is spoiled.
    """
    edited_texts = {source.text for source in edited}
    latest_runs = {cell.text: cell.cell or 0 for cell in origin.cells if cell.text in edited_texts}
    needed = cells_needed(origin.cells, origin.failed, latest_runs.values(), origin.seen_bound)
    *earlier, last = [cell for cell in effects_of(origin.cells, origin.seen_bound) if cell.source in needed]

    spoiled = {name.partition(".")[0].partition("[")[0] for name in names} & last.needs
    if is_spoiled:
        spoiled |= _used_up_by(last)
    chosen: list[Effects] = []
    while True:
        more = _choose(earlier, edited_texts, spoiled)
        if len(more) == len(chosen):
            return [cell.source for cell in (*chosen, last)]
        chosen = more
        for cell in chosen:
            spoiled |= _used_up_by(cell)


def _used_up_by(cell: Effects) -> set[str]:
    """Return the names that a second run of the cell would not find as the first did."""
    return (cell.may_change | cell.defines) & cell.needs - cell.imports


def _choose(cells: Sequence[Effects], edited_texts: Collection[str], spoiled: set[str]) -> list[Effects]:
    """Take the cells that are edited, that define something spoiled, or that use what one of those defines anew."""
    chosen = []
    renewed: set[str] = set()
    for cell in cells:
        is_edited = cell.source.text in edited_texts
        if is_edited or not cell.defines.isdisjoint(spoiled) or not cell.needs.isdisjoint(renewed):
            chosen.append(cell)
            renewed |= cell.defines - cell.imports - (set() if is_edited else cell.constants)
    return chosen
