"""Names an iteration as the user does: by the values of the variables that count their loops."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from workbench.trace.tables import NEVER, Rows, between
from workbench.trace.trace import Trace


class IterationName(NamedTuple):
    counters: tuple[tuple[str, int], ...] = ()
    """The variables with their values, from the outermost loop in."""
    number: int | None = None
    """The count of the iteration, if the variables do not tell it from all others."""

    def __str__(self) -> str:
        """Return 'epoch 3, i 450', or 'iteration 7', or 'iteration 7 (epoch 1)'."""
        if self.number is None:
            return self.variables
        return f"iteration {self.number}" + (f" ({self.variables})" if self.counters else "")

    @property
    def variables(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self.counters)

    def up_to(self, last: "IterationName", sign: str) -> str:
        """Return 'epoch 0, i 3 → 4' or the like. What the two names have in common is said once."""
        if last == self:
            return str(self)
        if self.number is not None and last.number is not None:
            word = "iteration" if "→" in sign else "iterations"
            return f"{word} {self.number}{sign}{last.number}"
        names = [name for name, _ in self.counters]
        has_same_loops = self.number == last.number and names == [name for name, _ in last.counters]
        if has_same_loops and self.counters[:-1] == last.counters[:-1]:
            return f"{self}{sign}{last.counters[-1][1]}"
        return f"{self} {sign.strip()} {last}"


class Counters:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._turns: dict[int, Rows] = {}
        self._readings: dict[int, Rows] = {}
        self._is_steady: dict[int, bool] = {}

    def turns(self, loop: int) -> Rows:
        """Return the rows for the iterations of any one loop."""
        if loop not in self._turns:
            self._turns[loop] = self._trace.turns[self._trace.turns["loop"] == loop]
        return self._turns[loop]

    def readings(self, loop: int) -> Rows:
        """Return the values that were read of a loop's variable during this recording."""
        if loop not in self._readings:
            rows = between(self._trace.counters, self._trace.notes.start, NEVER)
            self._readings[loop] = rows[rows["loop"] == loop]
        return self._readings[loop]

    def values_at(self, loops: Sequence[int], time: int) -> dict[int, int]:
        """Return what the variables of some nested loops stood at.

        That is their reading in the innermost running iteration, or else their last one before it. Release 0.1.0 read them
        at each backward, and so after the time that may be asked for.
        """
        start, end = self._trace.notes.start, NEVER
        for loop in loops:
            times = self.turns(loop)["time"]
            following = int(times.searchsorted(time, "right"))
            start = max(start, times[following - 1]) if following else start
            end = min(end, times[following]) if following < len(times) else end
        values = {}
        for loop in loops:
            readings = self.readings(loop)
            first, last = readings["time"].searchsorted((start, end))
            if first < last or (first and loop != loops[-1]):
                values[loop] = int(readings["value"][first if first < last else first - 1])
        return values

    def name(
        self, loops: Sequence[int], values: Mapping[int, int], main: int | None, number: int | None
    ) -> IterationName:
        """Return the name of a moment within some loops. If `main` is among them, `number` is that loop's count."""
        records = self._trace.notes.loops
        named = [loop for loop in loops if loop in values and loop < len(records) and records[loop].counter]
        counters = tuple((records[loop].counter, values[loop]) for loop in named)
        if main is None or main not in loops:
            return IterationName(counters)
        around = [loop for loop in loops[: loops.index(main)] if len(self.turns(loop)) > 1]
        are_enough = all(loop in named and self._moves_steadily(loop) for loop in (*around, main))
        return IterationName(counters, None if are_enough else number)

    def _moves_steadily(self, loop: int) -> bool:
        """Return whether a loop's variable only rises or only falls in each run of the loop, unlike a label or an index."""
        if loop not in self._is_steady:
            turns = self.turns(loop)
            readings = self.readings(loop)
            positions, first_rows = np.unique(
                turns["time"].searchsorted(readings["time"], "right") - 1, return_index=True
            )
            are_neighbours = (np.diff(turns["number"][positions]) == 1) & (turns["first"][positions[1:]] == 0)
            changes = np.diff(readings["value"][first_rows])[are_neighbours]
            self._is_steady[loop] = bool((changes > 0).all() or (changes < 0).all())
        return self._is_steady[loop]
