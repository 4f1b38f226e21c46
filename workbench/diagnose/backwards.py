"""Look-ups about the backwards of a trace that several kinds of fault share."""

from workbench.diagnose.fault import Event
from workbench.graph.run import Run
from workbench.trace.records import Conflict
from workbench.trace.tables import NONE
from workbench.trace.trace import Trace


def backward_event(trace: Trace, time: int) -> Event:
    row = trace.backward(time)
    return Event(NONE if row is None else int(row["site"]), time, time)


def first_conflict(run: Run, backward: int) -> Conflict:
    """The conflict that a failed backward raised on."""
    return next(conflict for conflict in run.notes.conflicts if conflict.backward == backward)
