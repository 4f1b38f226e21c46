"""Records a cell that has failed unwatched, by replaying it in the sandbox after the cells that it needs."""

import time
from threading import Event

from workbench.capture.autograd_errors import autograd_error_behind, kind_of
from workbench.options import Options
from workbench.replay.dependencies import cells_needed
from workbench.replay.job import Job
from workbench.replay.progress import Progress
from workbench.replay.run import Crashed, Replay, replay_in
from workbench.replay.sandbox.process import Sandbox, TimedOut
from workbench.trace.trace import Trace
from workbench.trial.plan import MOST_BACKWARDS_OF_A_FAILED_CELL, Origin, announcement_of, with_all_cells

_ONLY_AFTER_OTHER_CELLS = (
    "The cell did not fail after only the cells that it needs, but it did after all that have run. "
    "So something is left from an earlier run. Build your model or data again, and then run the cell."
)


class NotRepeated(Exception):
    """The replay did not get to the same failure. The message says what happened instead."""


class FailedCell:
    """The last cell of an origin, with the error that it ended in."""

    def __init__(self, origin: Origin, error: BaseException, options: Options) -> None:
        self.progress = Progress("Replaying", "starting Python", 0)
        self.remark = ""
        """What `record_again` has learned besides the trace."""
        self._origin = origin
        self._error = error
        self._job = Job(
            cells=cells_needed(origin.cells, origin.failed, required=(), seen_bound=origin.seen_bound),
            folder=origin.folder,
            records_every_cell=True,  # any of them may hold the line to blame
            backward_limits=dict.fromkeys(origin.failed, MOST_BACKWARDS_OF_A_FAILED_CELL),
            watches_nan=options.nan,
            watch=options.watch,
            values=options.values,
        )
        self._job_with_all_cells = with_all_cells(self._job, origin)

    def announcement(self) -> str:
        opening = "The replay runs the cells below in a new process, so this kernel stays as it is."
        return announcement_of(self._job, self._job_with_all_cells, opening)

    def record_again(self, timeout: float) -> Trace:
        """Return the trace of a replay that fails as the cell did, or raise `NotRepeated`."""
        try:
            with Sandbox.create() as sandbox:
                run = self._replay_enough_cells(sandbox, timeout)
        except TimedOut:
            raise NotRepeated(
                f"The replay was ended after {timeout:g} seconds ({self.progress.place}). --timeout gives it longer."
            ) from None
        except KeyboardInterrupt:
            raise NotRepeated("The replay was interrupted.") from None
        except Crashed as crash:
            raise NotRepeated(f"The replay crashed, with {crash}") from None
        if not _fails_alike(run, self._error):
            raise NotRepeated(self._other_ending(run))
        _use_cells_as_typed(run.trace, self._origin)
        return run.trace

    def _replay_enough_cells(self, sandbox: Sandbox, timeout: float) -> Replay:
        started = time.monotonic()

        def note_progress(place: str) -> None:
            self.progress = Progress("Replaying", place, int(time.monotonic() - started))

        first = replay_in(sandbox, self._job, started + timeout, Event(), note_progress)
        if _fails_alike(first, self._error) or self._job_with_all_cells is None:
            return first
        second = replay_in(sandbox, self._job_with_all_cells, started + timeout, Event(), note_progress)
        if first.error is None and _fails_alike(second, self._error):
            self.remark = _ONLY_AFTER_OTHER_CELLS
        return second

    def _other_ending(self, run: Replay) -> str:
        if run.error is None:
            return (
                "The replay did not fail. So the failure depends on random numbers, on a file that has changed since, "
                "or on something in this kernel that no cell made."
            )
        lines = [f"The replay failed in another way: {run.error}"]
        for earlier in run.earlier_errors:
            if earlier.cell not in self._origin.failed:
                lines.append(f"Before that, In[{earlier.cell}] failed in the replay with {earlier.error}")
        if run.refusal:
            lines.append(f"A replay may not change your files, and this one was told: {run.refusal}")
        return "\n".join(lines)


def _fails_alike(run: Replay, failure: BaseException) -> bool:
    """Return whether both ended in the same type of error, and met the same one of autograd's errors, if any."""
    if run.error is None:
        return False
    notes = run.trace.notes
    kinds_met = {conflict.kind for conflict in notes.conflicts} | {gap.detail for gap in notes.gaps}
    if notes.refusals:
        kinds_met.add("refused")
    kind = kind_of(autograd_error_behind(failure))
    return run.error.partition(":")[0] == type(failure).__name__ and (not kind or kind in kinds_met)


def _use_cells_as_typed(trace: Trace, origin: Origin) -> None:
    """Undo the replay's turning of magics into comments, and add the other cells, which a repair may have to edit."""
    typed = {cell.cell: cell for cell in origin.cells}
    sources = trace.notes.sources
    for index, source in enumerate(sources):
        cell = typed.get(source.cell)
        if cell is not None and cell.text.count("\n") == source.text.count("\n"):
            sources[index] = cell
    known = {source.text for source in sources}
    sources += [cell for cell in origin.cells if cell.text not in known]
