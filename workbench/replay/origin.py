"""The program that a recording came from, which is what a replay runs again."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from workbench.hosts.cells import Cells, running_shell
from workbench.replay.bindings import bound_by_cells
from workbench.trace.records import Source
from workbench.trace.trace import Trace


class Origin(NamedTuple):
    """The program that a recording came from: the cells up to the checked one, or a script and its arguments."""

    cells: Sequence[Source] = ()
    failed: frozenset[int] = frozenset()
    argv: Sequence[str] = ()
    is_module: bool = False
    folder: str | None = None
    """The current folder when the program began, if that is known."""
    seen_bound: Mapping[int, frozenset[str]] = {}
    """The names that each cell was seen to assign."""

    @classmethod
    def of_cells(cls, cells: Cells) -> "Origin | None":
        history = cells.history()
        if not history:
            return None
        shell = running_shell()
        folder = getattr(shell, "starting_dir", None)
        return cls(history, frozenset(cells.failed()), folder=folder, seen_bound=bound_by_cells(shell))

    def add_cells_to(self, trace: Trace) -> None:
        """Add the cells that a trace lacks. A repair may have to edit one of which nothing was recorded."""
        known = {source.text for source in trace.notes.sources}
        trace.notes.sources += [cell for cell in self.cells if cell.text not in known]

    @classmethod
    def of_script(cls, argv: Sequence[str]) -> "Origin | None":
        if not argv or not Path(argv[0]).is_file():
            return None
        script, *arguments = argv
        return cls(argv=[str(Path(script).absolute()), *arguments])
