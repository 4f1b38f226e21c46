"""Decides which of the program's loops is the training loop, and numbers its iterations as the user does."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from workbench.analysis.counters import Counters, IterationName
from workbench.trace.tables import NEVER, NONE, Ints, Rows, Wrote, between
from workbench.trace.trace import Trace


class Iterations:
    """`starts[i]` is when the iteration `numbers[i]` began. A thinned trace has only some of them.

    The numbers go on from one main loop into the next, as the explorer's slider does. Cards give each loop its own.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._counters = Counters(trace)
        self.turns = self._counters.turns
        self.main_loops = self._find_main_loops()
        turns = between(trace.turns, trace.notes.start, NEVER)
        self._main_turns = turns[np.isin(turns["loop"], self.main_loops)]
        self.starts = np.ascontiguousarray(self._main_turns["time"])
        self.numbers, self._own_numbers = self._number()
        self.end = self._find_end()
        """When the first thing after the last iteration happened."""

    def turn_at(self, loop: int, time: int) -> Rows | None:
        """Return the row of the last iteration of a loop that had begun by this time."""
        turns = self.turns(loop)
        position = turns["time"].searchsorted(time, "right") - 1
        return turns[position] if position >= 0 else None

    @cached_property
    def steps(self) -> Rows:
        """The writes that train: an optimizer's, and untracked ones to a trainable leaf."""
        writes = self._trace.writes
        is_trainable = np.array([weight.trainable for weight in self._trace.notes.weights] + [False])
        is_untracked = writes["flags"] & (Wrote.TRACKED | Wrote.UNSEEN) == 0
        is_optimizers = writes["flags"] & Wrote.STEP != 0
        return writes[is_optimizers | (is_trainable[writes["weight"]] & is_untracked)]

    @cached_property
    def training_loops(self) -> set[int]:
        """Every loop with a backward or an optimizer's step in it. A derivative that has a graph is part of a forward pass."""
        backwards = self._trace.backwards[self._trace.backwards["differentiable"] == 0]
        steps = self.steps[self.steps["flags"] & Wrote.STEP != 0]
        return self._loops_around(backwards) | self._loops_around(steps)

    def number_at(self, time: int) -> int | None:
        """Return the iteration that a time falls in, if any, as its own loop counts."""
        position = self.starts.searchsorted(time, "right") - 1
        return int(self._own_numbers[position]) if position >= 0 and time < self.end else None

    def name_at(self, time: int, site: int | None = None) -> IterationName | None:
        """Return the name of the iteration in which something happened, or None if that was outside the training loop.

        A site also tells which other loops that train were running, such as an inner loop for a critic.
        """
        number = self.number_at(time)
        position = self.starts.searchsorted(time, "right") - 1
        main = None if number is None else int(self._main_turns["loop"][position])
        loops = [
            loop
            for loop in self._trace.loops_at(self._site_at(time) if site is None else site)
            if loop in self._named_loops
        ]
        if not loops and main is not None:
            loops = self._nests[main]
        name = self._counters.name(loops, self._counters.values_at(loops, time), main, number)
        if name.counters or name.number is not None:
            return name
        return None if number is None else IterationName(number=number)

    def name_of_latest(self, main: int, values: Mapping[int, int], number: int) -> IterationName:
        """Return the name of a main loop's iteration that has begun since the trace was taken, given its loops' variables."""
        own = np.flatnonzero(self._main_turns["loop"] == main)
        shift = int(self.numbers[own[-1]] - self._own_numbers[own[-1]]) if len(own) else 0
        return self._counters.name(self._nests[main], values, main, number - shift)

    def name_of(self, start: int) -> IterationName:
        """Return the name of the whole iteration that begins at this time."""
        return self.name_at(start, NONE) or IterationName()

    @cached_property
    def is_numbered_by_variable(self) -> bool:
        """Whether the numbers are the values of the one main loop's variable."""
        if len(self.main_loops) != 1 or not len(self.starts) or self._has_stride(self.main_loops[0]):
            return False
        readings = self._counters.readings(self.main_loops[0])
        return len(readings) > 0 and readings["value"][-1] == self.numbers[-1]

    def between(self, earlier: Rows, later: Rows) -> Ints:
        """Return how many iterations lie between pairs of times. What came before the loop counts as its first."""
        if not len(self.starts):
            return np.zeros(len(earlier), np.int64)
        numbers = np.append(self.numbers[0], self.numbers)
        return numbers[self.starts.searchsorted(later, "right")] - numbers[self.starts.searchsorted(earlier, "right")]

    def bounds_at(self, time: int) -> tuple[int, int]:
        """Return the start and end of the iteration that a time falls in, or else of what comes before or after them."""
        bounds = np.concatenate([[0, self._trace.notes.start], self.starts, [self.end, NEVER]])
        position = int(bounds.searchsorted(time, "right").clip(1, len(bounds) - 1))
        return int(bounds[position - 1]), int(bounds[position])

    def _site_at(self, time: int) -> int:
        """Return the site of the node, the write or the backward of exactly this time."""
        for rows in (self._trace.nodes, self._trace.writes, self._trace.backwards):
            position = bisect_left(rows["time"], time)
            if position < len(rows) and rows["time"][position] == time:
                return int(rows["site"][position])
        return NONE

    @cached_property
    def _named_loops(self) -> set[int]:
        return self.training_loops.union(*self._nests.values())

    @cached_property
    def _nests(self) -> dict[int, list[int]]:
        """For each main loop, the loops from the outermost down to it."""
        main_loops = set(self.main_loops)
        return {
            main: list(site.loops[: site.loops.index(main) + 1])
            for site in self._trace.notes.sites
            for main in main_loops.intersection(site.loops)
        }

    def _loops_around(self, rows: Rows) -> set[int]:
        return {loop for site in np.unique(rows["site"]).tolist() for loop in self._trace.loops_at(site)}

    def _find_main_loops(self) -> list[int]:
        """Return for each top-level loop the innermost that holds all its backwards, a step, and the making of the loss."""
        trace = self._trace
        backwards = between(trace.backwards, trace.notes.start, NEVER)
        if not len(backwards):
            return self._forward_loops()
        first_of_each_site = backwards[np.unique(backwards["site"], return_index=True)[1]]
        nests_by_outermost = defaultdict(list)
        for backward in first_of_each_site:
            if loops := trace.loops_at(backward["site"]):
                around_loss = trace.loops_at(trace.site_of(backward["root"]))
                around_both = [loop for loop in loops if loop in around_loss]
                nests_by_outermost[loops[0]].append(around_both or list(loops))
        with_step = self._loops_around(self.steps)
        main_loops = []
        for nests in nests_by_outermost.values():
            around_all = [loop for loop in nests[0] if all(loop in nest for nest in nests)]
            around_step_too = [loop for loop in around_all if loop in with_step]
            main_loops.append((around_step_too or around_all)[-1])
        return main_loops

    def _forward_loops(self) -> list[int]:
        """Return the user's outermost loops that make nodes, other than a model's own. This is for a run with no backward."""
        trace = self._trace
        found = set()
        for site in np.unique(trace.nodes["site"][trace.node_ids >= trace.notes.start]).tolist():
            candidates = [loop for loop in trace.loops_at(site) if self._may_be_forward_loop(loop)]
            found.update(candidates[:1])
        return sorted(found)

    def _may_be_forward_loop(self, loop: int) -> bool:
        record = self._trace.notes.loops[loop]
        is_users = self._trace.notes.frames[record.header].user
        return is_users and not record.in_module and len(self.turns(loop)) > 1

    def _number(self) -> tuple[Ints, Ints]:
        """Return the numbers of the iterations throughout the run, and within their own loops."""
        turns = self._main_turns
        increases = np.ones(len(turns), np.int64)
        own_numbers = np.zeros(len(turns), np.int64)
        for loop in self.main_loops:
            own = np.flatnonzero(turns["loop"] == loop)
            increases[own] = np.maximum(np.diff(turns["number"][own], prepend=-1), 1)
            own_numbers[own] = self._by_counter(loop, self.starts[own], np.cumsum(increases[own]) - 1)
        return own_numbers if len(self.main_loops) == 1 else np.cumsum(increases) - 1, own_numbers

    def _by_counter(self, loop: int, starts: Ints, numbers: Ints) -> Ints:
        """Use the loop's own counter where it counts in ones: it may start at 1, and knows of iterations without torch."""
        counters = self._counters.readings(loop)
        known, first_rows = np.unique(starts.searchsorted(counters["time"], "right") - 1, return_index=True)
        if not len(known) or known[0] < 0:
            return numbers
        shifts = counters["value"][first_rows] - numbers[known]
        leaps = np.diff(shifts)
        starts_again = (leaps < 0).any()
        always_leaps = len(leaps) > 0 and leaps.all()
        if starts_again or (always_leaps and self._has_stride(loop)):
            return numbers
        next_known = np.minimum(known.searchsorted(np.arange(len(numbers))), len(known) - 1)
        return numbers + shifts[next_known]

    def _has_stride(self, loop: int) -> bool:
        """Return whether a loop's `range` has a third argument."""
        notes = self._trace.notes
        header = notes.frames[notes.loops[loop].header]
        arguments = self._trace.code(header.source, header.line).partition("range(")[2]
        return arguments.count(",") >= 2

    def _find_end(self) -> int:
        trace = self._trace
        end = trace.notes.end + 1
        if not len(self.starts):
            return end
        main_loops = set(self.main_loops)
        is_outside = np.array([main_loops.isdisjoint(site.loops) for site in trace.notes.sites] + [False])
        for rows in (trace.nodes, trace.writes, trace.backwards):
            later = rows[rows["time"].searchsorted(self.starts[-1]) :]
            end = int(later["time"][is_outside[later["site"]]].min(initial=end))
        return end
