"""Records a cell that has failed unwatched, by replaying it in the sandbox after the cells that it needs."""

import time
from threading import Event

from workbench.capture.autograd_errors import autograd_error_behind, kind_of
from workbench.options import Options, ReplayOptions
from workbench.replay import consent
from workbench.replay.job import Job
from workbench.replay.obstacles import TRIED_THE_NETWORK, obstacles, remarks_on
from workbench.replay.origin import Origin
from workbench.replay.progress import Progress
from workbench.replay.proposal import Proposal, propose
from workbench.replay.run import Replay, has_tried_the_network, replay_in
from workbench.replay.sandbox.process import Crashed, Sandbox, TimedOut
from workbench.trace.trace import Trace

_OPENING = "The replay runs these cells in a new process, so this kernel stays as it is:"
_ONLY_AFTER_OTHER_CELLS = (
    "The cell did not fail after only the cells that it needs, but it did after more of those that have run. "
    "So something is left from an earlier run. Build your model or data again, and then run the cell."
)


class NotRepeated(Exception):
    """The replay did not get to the same failure. The message says what happened instead."""


class FailedCell:
    """The last cell of an origin, with the error that it ended in."""

    def __init__(self, origin: Origin, error: BaseException, options: Options, replay_options: ReplayOptions) -> None:
        self.progress = Progress("Replaying", "not begun", 0)
        self._origin = origin
        self._error = error
        self._first_run_passed: bool | None = None
        job = Job(
            records_every_cell=True,  # any of them may hold the line to blame
            watches_nan=options.nan,
            watch=options.watch,
            values=options.values,
        )
        self._proposal = propose(origin, job, replay_options)

    @property
    def remark(self) -> str:
        """What `record_again` has learned besides the trace."""
        return _ONLY_AFTER_OTHER_CELLS if self._first_run_passed else ""

    def record_again(self, tell: consent.Tell) -> Trace:
        """Return the trace of a replay that fails as the cell did, or raise `NotRepeated`."""
        try:
            consent.before_starting(self._proposal, _OPENING, tell)
            run = self._replay_enough_cells(self._proposal)
            if not self._fails_alike(run) and not obstacles(run) and self._proposal.other_cells:
                run = self._replay_with_other_cells(run, tell)
        except consent.Declined as declined:
            raise NotRepeated(str(declined)) from None
        except KeyboardInterrupt:
            raise NotRepeated("The replay was interrupted.") from None
        except Crashed as crash:
            raise NotRepeated(f"The replay ended early, because {crash}") from None
        if not self._fails_alike(run):
            raise NotRepeated(self._other_ending(run))
        _use_cells_as_typed(run.trace, self._origin)
        return run.trace

    def _replay_with_other_cells(self, run: Replay, tell: consent.Tell) -> Replay:
        try:
            return self._replay_enough_cells(consent.before_other_cells(self._proposal, tell))
        except consent.Declined as declined:
            raise NotRepeated(f"{self._other_ending(run)}\n{declined}") from None

    def _replay_enough_cells(self, proposal: Proposal) -> Replay:
        """Return the first of the proposal's replays that fails as the cell did, or else the last."""
        started = time.monotonic()
        timeout = proposal.options.timeout

        def note_progress(place: str) -> None:
            self.progress = Progress("Replaying", place, int(time.monotonic() - started))

        with Sandbox.create(proposal.confinement) as sandbox:
            for job in proposal.jobs:
                try:
                    run = replay_in(sandbox, job, started + timeout, Event(), note_progress)
                except TimedOut:
                    said = f"The replay was ended after {timeout:g} seconds ({self.progress.place}). --timeout gives it longer."
                    if has_tried_the_network(sandbox):
                        said += f"\n{TRIED_THE_NETWORK}"
                    raise NotRepeated(said) from None
                if self._first_run_passed is None:
                    self._first_run_passed = run.error is None
                if self._fails_alike(run):
                    break
        return run

    def _fails_alike(self, run: Replay) -> bool:
        """Return whether both ended in the same type of error, and met the same one of autograd's errors, if any."""
        if run.error is None:
            return False
        notes = run.trace.notes
        kinds_met = {conflict.kind for conflict in notes.conflicts} | {gap.detail for gap in notes.gaps}
        if notes.refusals:
            kinds_met.add("refused")
        kind = kind_of(autograd_error_behind(self._error))
        return run.error.partition(":")[0] == type(self._error).__name__ and (not kind or kind in kinds_met)

    def _other_ending(self, run: Replay) -> str:
        remarks = [*remarks_on(run, self._origin.failed), *obstacles(run)]
        if run.error is not None:
            return "\n".join([f"The replay failed in another way: {run.error}", *remarks])
        if remarks:
            return "\n".join(["The replay did not fail.", *remarks])
        return (
            "The replay did not fail. So the failure depends on random numbers, on a file that has changed since, "
            "or on something in this kernel that the replayed cells did not make."
        )


def _use_cells_as_typed(trace: Trace, origin: Origin) -> None:
    """Undo the replay's turning of magics into comments, and add the other cells, which a repair may have to edit."""
    typed = {cell.cell: cell for cell in origin.cells}
    sources = trace.notes.sources
    for index, source in enumerate(sources):
        cell = typed.get(source.cell)
        if cell is not None and cell.text.count("\n") == source.text.count("\n"):
            sources[index] = cell
    origin.add_cells_to(trace)
