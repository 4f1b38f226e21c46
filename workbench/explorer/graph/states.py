"""How an operation, or a group of them, stands at each moment."""

from enum import StrEnum
from typing import NamedTuple

import numpy as np

from workbench.analysis.run import Run
from workbench.trace.tables import NEVER, Ints, Rows


class SaveState(StrEnum):
    """Where one marker stands for several things, the state that comes first here is shown."""

    REACHED = "reached"
    FAILED = "failed"
    CHANGED = "changed"
    FINE = "fine"
    FREED = "freed"
    WRITE = "write"
    BACKWARD = "backward"
    LEAF = "leaf"


class StateChange(NamedTuple):
    moment: int
    state: SaveState


History = list[StateChange]
"""In order of time. Before its first entry the thing does not exist yet."""


def history(never: int, *changes: tuple[int, SaveState]) -> History:
    """Return the changes that happen and show. Each overrides those given before it, from its moment on."""
    shown: History = []
    for moment, state in reversed(changes):
        if moment < (shown[-1].moment if shown else never):
            shown.append(StateChange(moment, state))
    return shown[::-1]


def positions_in(node_ids: Ints, nodes: Rows) -> tuple[Ints, Rows]:
    """Return where some nodes are among sorted ids, and which of them are there at all."""
    if not len(node_ids):
        return np.zeros(len(nodes), np.int64), np.zeros(len(nodes), bool)
    positions = node_ids.searchsorted(nodes).clip(max=len(node_ids) - 1)
    return positions, node_ids[positions] == nodes


class NodeTimes:
    """Holds for each node of the trace when a tensor that it saved changed, and when a backward then reached it."""

    def __init__(self, run: Run) -> None:
        self._node_ids = run.trace.node_ids
        self.changed = np.full(len(self._node_ids), NEVER)
        self.reached = np.full(len(self._node_ids), NEVER)
        self._note(self.changed, run.versions.saves["time"], run.versions.changed)
        conflicts = run.notes.conflicts
        silent = [conflict for conflict in conflicts if conflict.changes]
        self._note(self.changed, [each.node for each in silent], [each.changes[0].time for each in silent])
        self._note(self.reached, [each.node for each in conflicts], [each.backward for each in conflicts])
        blamed = [record for record in run.notes.non_finite if record.node is not None]
        self._note(self.reached, [each.node for each in blamed], [each.backward for each in blamed])

    def _note(self, earliest: Ints, nodes: object, times: object) -> None:
        positions, is_known = positions_in(self._node_ids, np.asarray(nodes, np.int64))
        np.minimum.at(earliest, positions[is_known], np.asarray(times, np.int64)[is_known])

    def of(self, nodes: Ints) -> tuple[Ints, Ints]:
        """Return both times for some of the trace's nodes."""
        positions = self._node_ids.searchsorted(nodes)
        return self.changed[positions], self.reached[positions]
