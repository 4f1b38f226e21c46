"""What a trial will replay, worked out before anything runs so that it can be shown first."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, structs

from workbench.diagnose.fault import Fault
from workbench.errors import WorkbenchError
from workbench.graph.run import Run
from workbench.repair.edits import KEEPS_GRADIENTS, Repair
from workbench.trace.records import Source
from workbench.trial.dependencies import cells_needed


class Origin(NamedTuple):
    """The program that a recording came from: the cells up to the checked one, or a script and its arguments."""

    cells: Sequence[Source] = ()
    failed: frozenset[int] = frozenset()
    argv: Sequence[str] = ()

    @classmethod
    def of_cells(cls, cells: Sequence[Source], failed: set[int]) -> "Origin | None":
        return cls(cells, frozenset(failed)) if cells else None

    @classmethod
    def of_script(cls, argv: Sequence[str]) -> "Origin | None":
        return cls(argv=[str(Path(argv[0]).absolute()), *argv[1:]]) if argv and Path(argv[0]).is_file() else None


class Replay(Struct):
    """One process's job."""

    cells: list[Source]
    argv: list[str]
    files: dict[str, str]
    """Texts to be used in place of what is on disk."""
    nan: bool
    copy_saves: bool = False
    gradients_at: int | None = None
    """The number of the backward whose gradients are wanted."""


class Plan(NamedTuple):
    original: Replay
    repaired: Replay
    kind: str
    headline: str
    has_reference: bool


def plan_for(run: Run, origin: Origin | None, fault: Fault, headline: str, repair: Repair) -> Plan:
    if origin is None:
        raise WorkbenchError(
            "There is no program to replay: try the repair in the notebook that recorded it, or call record() in the main script."
        )
    sources = run.notes.sources
    edited = repair.edited(sources)
    texts = {source.text: text for source, text in edited.items() if source.cell is not None}
    ran = [
        sources[frame.source]
        for event in (fault.saved, *fault.writes)
        if event
        for frame in run.trace.stack(event.site)
    ]
    required = {source.cell for source in (*edited, *ran) if source.cell is not None}
    # An earlier run of the checked cell is left out: the trial is of a first run.
    required -= {cell.cell for cell in origin.cells[:-1] if cell.text == origin.cells[-1].text}
    cells = cells_needed(origin.cells, origin.failed, required) if origin.cells else []
    files = {source: text for source, text in edited.items() if source.cell is None}
    original = Replay(cells, list(origin.argv), {source.name: source.text for source in files}, fault.kind == "nan")
    repaired = structs.replace(
        original,
        cells=[structs.replace(cell, text=texts.get(cell.text, cell.text)) for cell in cells],
        files={source.name: text for source, text in files.items()},
    )
    # Copying what is saved gives the true gradients, unless the tensor was never saved through autograd.
    can_copy = fault.kind in ("stale", "silent") and fault.conflicts[0].route not in ("ctx", "checkpoint", "hooks")
    has_reference = can_copy and repair.action in {*KEEPS_GRADIENTS, "own_copy", "move_write"}
    return Plan(original, repaired, fault.kind, headline, has_reference)
