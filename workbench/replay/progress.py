"""How far a trial has come, and a way to print that."""

from collections.abc import Callable
from typing import NamedTuple

_SECONDS_BETWEEN_LINES = 15


class Progress(NamedTuple):
    stage: str
    """Which replay is running, and why."""
    place: str
    """Where that replay is, such as "In[3], 120 backwards"."""
    seconds: int
    """Since the trial began."""

    def __str__(self) -> str:
        return f"{self.stage} ({self.place}; {self.seconds} s so far)."


class ProgressLines:
    """Writes a line when a replay begins, and one now and then while it runs."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self._write = write
        self._written = Progress("", "", 0)

    def __call__(self, progress: Progress) -> None:
        if progress.stage != self._written.stage:
            self._write(f"{progress.stage} ...")
        elif progress.seconds >= self._written.seconds + _SECONDS_BETWEEN_LINES:
            self._write(str(progress))
        else:
            return
        self._written = progress
