"""From a trace to the faults in it: one module for each kind."""

from workbench.diagnose import changed, freed, leak, nan, refused
from workbench.diagnose.fault import Event, Fault
from workbench.graph.run import Run
from workbench.syntax.code import Program

_URGENCY = {"stale": 0, "freed": 0, "refused": 0, "silent": 1, "nan": 2, "leak": 3}


def diagnose(run: Run, program: Program) -> list[Fault]:
    """The fault that ended the run comes first."""
    faults = [fault for kind in (changed, freed, refused, nan, leak) for fault in kind.find(run, program)]
    faults += _unexplained(run)
    raised = [fault for fault in faults if fault.raised]
    last = max(fault.time for fault in raised) if raised and run.notes.outcome == "autograd_error" else None
    return sorted(faults, key=lambda fault: (fault.time != last, _URGENCY[fault.kind], fault.time, not fault.raised))


def _unexplained(run: Run) -> list[Fault]:
    """Errors of autograd behind which the recorder saw no conflict."""
    end = run.notes.end
    return [
        Fault("stale" if gap.detail == "stale" else "freed", end, raised=True, backward=Event(gap.site, end))
        for gap in run.notes.gaps
        if gap.reason == "unexplained"
    ]
