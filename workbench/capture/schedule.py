"""Decides when the recorder watches every call to torch, and when it rests.

A *round* runs from the end of one backward to the end of the next. There is one rule: watch while something is new, and
otherwise only as much as a share of the run's time pays for. At rest the sentinel still looks at every backward and step,
and `hooks/tripwires.py` wakes the recorder before any line calls torch that it does not know.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from time import perf_counter

from workbench.capture.log import Log
from workbench.trace.records import Rest
from workbench.trace.tables import NEVER

ALLOWANCE = 0.08
"""The seconds that a budget starts with, and can save up. A short run does not use them up, and so never rests."""
SHARE = 0.005
"""The share of a run's time that each budget gains."""
_SECONDS_PER_CALL = 2e-5
_CALLS_FOR_A_ROUND = 15
"""What watching a round costs besides its calls."""
_QUIET_ROUNDS = 4
"""How many rounds are watched after the last that had something new."""


class Budget:
    """Time for work that is useful, but not needed at every iteration.

    Callers spend estimates and not measured times, so that a short run is recorded alike on a slow machine and a fast one.
    A budget that has run out opens again only when it is half full, which gives stretches of whole iterations.
    """

    def __init__(self) -> None:
        self._seconds = ALLOWANCE
        self._counted_until = perf_counter()
        self._is_open = True

    def is_open(self) -> bool:
        now = perf_counter()
        self._seconds = min(self._seconds + SHARE * (now - self._counted_until), ALLOWANCE)
        self._counted_until = now
        self._is_open = self._seconds > (0 if self._is_open else ALLOWANCE / 2)
        return self._is_open

    def gain(self, seconds: float) -> None:
        self._seconds += seconds

    def spend(self, seconds: float) -> None:
        """Take time from the budget. Debts do not add up, since work that is done on an empty budget had to be done."""
        self._seconds = max(self._seconds, 0) - seconds


class Schedule:
    def __init__(self, log: Log) -> None:
        self._log = log
        self.budget = Budget()
        self.never_rests = False
        self.is_resting = False
        self.is_long_run = False
        """Whether the allowance has been used up. Only from then on is it worth learning what a round looks like."""
        self.has_watched_round = True
        """Whether the running round has been watched from its beginning."""
        self.wants_results = False
        """Is set by a probe while it needs to see the result of every call."""
        self.calls = 0
        """The calls to torch that were watched in this round."""
        self.on_wake: Callable[[], None] = lambda: None
        self._rounds_to_watch = 0
        self._wakings: Counter[Hashable] = Counter()

    def can_afford_more(self) -> bool:
        """Return whether this round is watched because there is time for it, and not only because it has to be."""
        return self.never_rests or (not self.is_resting and self.budget.is_open())

    def keep_watching(self, rounds: int = 0) -> None:
        """Put off the next rest, because something is new or cannot be seen at rest."""
        self._rounds_to_watch = max(self._rounds_to_watch, rounds, _QUIET_ROUNDS)

    def note_new(self, what: Hashable) -> None:
        """Wake, or stay awake, for something that is not known yet. Whoever has taken the mode off must put it on again.

        It becomes known only in a round that is watched whole. So each time that the same thing wakes the recorder, that
        stays awake twice as long, until it is still awake when the thing comes round again.
        """
        self.keep_watching()
        if self.is_resting and self._log.on_recorded_thread():
            self._wakings[what] += 1
            self.keep_watching(1 << self._wakings[what])
            self.wake()

    def wake(self) -> None:
        if self.is_resting:
            self.is_resting = False
            rests = self._log.notes.rests
            rests[-1] = Rest(rests[-1].start, self._log.now())
            self.on_wake()

    def end_round(self) -> bool:
        """Settle the cost of a round. Return whether the next can do without being watched."""
        if not self.is_resting:
            self.budget.spend((self.calls + _CALLS_FOR_A_ROUND) * _SECONDS_PER_CALL)
            self._rounds_to_watch -= 1
        self.calls = 0
        if self.never_rests or self.budget.is_open():
            return False
        if not self.is_long_run:
            self.is_long_run = True
            self.keep_watching()
        return self._rounds_to_watch <= 0 and not self.wants_results

    def rest(self) -> None:
        self.is_resting = True
        self._log.notes.rests.append(Rest(self._log.now(), NEVER))
