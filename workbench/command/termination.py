"""Ends the process as the program would have ended it, but only after the report is out."""

import contextlib
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from workbench import launch


class Terminated(SystemExit):
    """The process was asked to end."""


@contextlib.contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """When one rank fails, `torchrun` terminates the others. They get to write their traces first."""

    def unwind(number: int, frame: Any) -> None:
        if os.getpid() != process:
            die_of(number)
        stack = [entry for entry, _ in traceback.walk_stack(frame)]
        if any(entry.f_code is launch.run.__code__ for entry in stack):  # else the report is being written already
            raise Terminated(128 + number)

    process, previous = os.getpid(), signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def flush() -> None:
    with contextlib.suppress(ValueError, OSError, AttributeError):  # the program may have closed or replaced it
        sys.stdout.flush()


def die_of(number: int) -> None:
    """End with the status that the signal would have given."""
    flush()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def end_with(error: BaseException | None) -> int | str | None:
    """Show an error as Python would, and give the status that it would exit with."""
    if error is None:
        return 0
    if isinstance(error, SystemExit):
        return error.code
    sys.excepthook(type(error), error, error.__traceback__)
    return 1
