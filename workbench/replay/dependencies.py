"""Which earlier cells built the state that a cell starts from.

The history says which cells ran, in which order, and which of them failed. `bindings` has seen which names they assigned.
What they did to objects is read from their source, and where that is in doubt the cell is taken. The replay itself is the
check: if it does not show the fault, more cells are needed.
"""

from collections.abc import Collection

from workbench.hosts.cells import find_magic
from workbench.replay.effects import effects_of
from workbench.replay.origin import Origin
from workbench.trace.records import Source


def cells_needed(origin: Origin, required: Collection[int] = (), with_leftovers: bool = False) -> list[Source]:
    """Return the origin's last cell, after those that define or may change what it uses.

    A trial is of a first run. So what earlier runs of the last cell and failed cells may have changed counts only
    `with_leftovers`.
    """
    *earlier, last = effects_of(origin.cells, origin.seen_bound)
    needed = set(last.needs)
    chosen = [last.source]
    for cell in reversed(earlier):
        if not with_leftovers and code_of(cell.source) == code_of(last.source):
            continue
        has_failed = cell.source.cell in origin.failed
        defines_one = not cell.defines.isdisjoint(needed)
        may_change_one = cell.has_global_setting or not cell.may_change.isdisjoint(needed)
        if cell.source.cell in required or defines_one or (may_change_one and (with_leftovers or not has_failed)):
            chosen.insert(0, cell.source)
            if not has_failed:
                needed -= cell.always_defines
            needed |= cell.needs
    return chosen


def code_of(cell: Source) -> str:
    """Return a cell's text without the magic, which is often added only after the cell has failed."""
    lines = cell.text.splitlines()
    magic = find_magic(lines)
    if magic is not None:
        del lines[magic.position]
    return "\n".join(lines).strip()
