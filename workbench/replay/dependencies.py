"""Which earlier cells built the state that a cell starts from.

The history says which cells ran, in which order, and which of them failed. `bindings` has seen which names they assigned.
What they did to objects is read from their source, and where that is in doubt the cell is taken. The replay itself is the
check: if it does not show the fault, all cells run.
"""

from collections.abc import Collection, Mapping, Sequence

from workbench.cells import find_magic
from workbench.replay.effects import Effects, effects_of
from workbench.trace.records import Source


def cells_needed(
    history: Sequence[Source],
    failed: Collection[int],
    required: Collection[int],
    seen_bound: Mapping[int, frozenset[str]] = {},
) -> list[Source]:
    """Return the last cell of `history`, after those that define or may change what it uses.

    Earlier runs of the last cell are left out: a trial is of a first run.
    """
    *earlier, last = effects_of(history, seen_bound)
    needed = set(last.needs)
    chosen = [last.source]
    for cell in reversed(earlier):
        if _code_of(cell.source) == _code_of(last.source):
            continue
        has_failed = cell.source.cell in failed
        if cell.source.cell in required or _affects(cell, needed, has_failed):
            chosen.insert(0, cell.source)
            if not has_failed:
                needed -= cell.always_defines
            needed |= cell.needs
    return chosen


def _affects(cell: Effects, needed: set[str], has_failed: bool) -> bool:
    if not cell.defines.isdisjoint(needed):
        return True
    return not has_failed and (cell.has_global_setting or not cell.may_change.isdisjoint(needed))


def _code_of(cell: Source) -> str:
    """Return a cell's text without the magic, which is often added only after the cell has failed."""
    lines = cell.text.splitlines()
    magic = find_magic(lines)
    if magic is not None:
        del lines[magic.position]
    return "\n".join(lines).strip()
