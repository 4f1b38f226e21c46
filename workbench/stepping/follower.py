"""Keeps up with a running program: which iteration it is in, and what is known of it so far.

Which loop is the training loop is decided from the trace, as it is at the end. That takes a copy of the trace, so between
two copies the iterations are only counted.
"""

import time
from typing import TYPE_CHECKING

from workbench.analysis.iterations import Iterations
from workbench.explanation import Explanation
from workbench.trace.waypoints import Phase

if TYPE_CHECKING:
    from workbench.capture.probes.waypoints import Waypoint

_LEAST_SECONDS_BETWEEN_LOOKS = 0.4
_SHARE_OF_TIME = 0.015
"""Looks become rarer as they become dearer, so that they take this share of the run."""
_MOST_SECONDS_AFTER_FIRST_LOOK = 4.0
"""The first look also fills caches, and so says little about the cost of the next."""
_MOST_TRAINING_SITES = 32


class Follower:
    def __init__(self) -> None:
        self.iteration: int | None = None
        """The latest iteration of the training loop to have begun, once it is known which loop that is."""
        self.name = ""
        """What the user calls that iteration."""
        self._iterations: Iterations | None = None
        self._main_loops: set[int] = set()
        self._training_sites: set[int] = set()
        self._suspect_records = 0
        self._next_look = time.monotonic() + _LEAST_SECONDS_BETWEEN_LOOKS
        self._has_looked = False

    def count(self, waypoint: "Waypoint") -> None:
        """Bring `iteration` up to date. A backward or a step at a new place may show which loop trains."""
        if waypoint.phase is Phase.ITERATION:
            if self.begins_training_iteration(waypoint):
                self._begin_iteration(waypoint)
        elif waypoint.phase in (Phase.BACKWARD, Phase.STEP):
            is_new = waypoint.site not in self._training_sites
            if is_new and len(self._training_sites) < _MOST_TRAINING_SITES:
                self._training_sites.add(waypoint.site)
                self._renumber(Iterations(waypoint.trace()), waypoint)

    def is_in_training_loop(self, waypoint: "Waypoint") -> bool:
        return not self._main_loops.isdisjoint(waypoint.loops_around())

    def begins_training_iteration(self, waypoint: "Waypoint") -> bool:
        return waypoint.loop in self._main_loops

    def is_between_iterations(self, waypoint: "Waypoint") -> bool:
        """Return whether the training loop goes round here, or a loop that is not inside it."""
        if waypoint.phase is not Phase.ITERATION:
            return False
        return self.begins_training_iteration(waypoint) or not self.is_in_training_loop(waypoint)

    def has_news(self, waypoint: "Waypoint") -> bool:
        """Return whether a finding may have come. A fault that keeps adding records counts only when they have doubled."""
        return waypoint.suspect_records() >= max(1, 2 * self._suspect_records)

    def is_look_due(self, waypoint: "Waypoint") -> bool:
        return time.monotonic() >= self._next_look and self.is_between_iterations(waypoint)

    def look(self, waypoint: "Waypoint") -> Explanation:
        """Return all that is known so far."""
        explanation = Explanation(waypoint.trace_with_live_graphs(), is_running=True)
        self._suspect_records = waypoint.suspect_records()
        self._renumber(explanation.run.iterations, waypoint)
        return explanation

    def rest_after(self, seconds: float) -> None:
        """Put off the next look, after one that took this much of the processor's time, with its drawing."""
        rest = max(_LEAST_SECONDS_BETWEEN_LOOKS, seconds / _SHARE_OF_TIME)
        if not self._has_looked:
            rest = min(rest, _MOST_SECONDS_AFTER_FIRST_LOOK)
        self._has_looked = True
        self._next_look = time.monotonic() + rest

    def _renumber(self, iterations: Iterations, waypoint: "Waypoint") -> None:
        self._iterations = iterations
        self._main_loops = set(iterations.main_loops)
        self.iteration = int(iterations.numbers[-1]) if len(iterations.numbers) else None
        self.name = "" if self.iteration is None else str(iterations.name_of(int(iterations.starts[-1])))
        if self.begins_training_iteration(waypoint):
            self._begin_iteration(waypoint)  # the trace ends before this one

    def _begin_iteration(self, waypoint: "Waypoint") -> None:
        if self.iteration is None or self._iterations is None:
            return
        values = waypoint.counters()
        self.iteration += 1
        if self._iterations.is_numbered_by_variable:
            self.iteration = max(self.iteration, values.get(waypoint.loop, 0))
        self.name = str(self._iterations.name_of_latest(waypoint.loop, values, self.iteration))
