"""Runs the replays of a plan, one after another, until the verdict is known."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from threading import Event

from msgspec import structs

from workbench.errors import WorkbenchError
from workbench.replay.job import Autograd, Job, Milestone
from workbench.replay.progress import Progress
from workbench.replay.run import Crashed, Replay, replay_in
from workbench.replay.sandbox.process import Sandbox, Stopped, TimedOut
from workbench.replay.summary import summarise
from workbench.trial.judge import Baseline, Missing, judge
from workbench.trial.plan import Candidate, Plan
from workbench.trial.verdict import Trial, Verdict

TIME_LIMIT = 120.0
"""Seconds, for all the replays of a trial together."""


class _NotShown(WorkbenchError):
    """The replayed cells did not do what the user's run did, so more cells may be needed."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial


def run_trial(
    plan: Plan, timeout: float, stop: Event, on_progress: Callable[[Progress], None] = lambda progress: None
) -> Trial:
    """Replay the program as it is and repaired, and return the verdict. Setting `stop` ends the trial early."""
    with Sandbox.create() as sandbox:
        return _Replays(sandbox, plan, timeout, stop, on_progress).run()


class _Replays:
    def __init__(
        self, sandbox: Sandbox, plan: Plan, timeout: float, stop: Event, on_progress: Callable[[Progress], None]
    ) -> None:
        self._sandbox = sandbox
        self._plan = plan
        self._started_at = time.monotonic()
        self._deadline = self._started_at + timeout
        self._stop = stop
        self._on_progress = on_progress
        self._progress = Progress("", "", 0)
        self._trials: list[Trial] = []
        """One for each repair that has its verdict."""

    def run(self) -> Trial:
        try:
            self._try_with_enough_cells()
        except Stopped:
            self._add(Trial(Verdict.INTERRUPTED, _sentences=("The trial was stopped, so it proves nothing.",)))
        except TimedOut:
            where = f"It had come this far: {self._progress}"
            said = ("The trial reached its time limit, so it proves nothing.", where)
            self._add(Trial(Verdict.TIMED_OUT, _sentences=said))
        except _NotShown as failure:
            self._add(failure.trial)
        except WorkbenchError as error:
            self._add(_ended_early(str(error)))
        first, *others = self._trials
        return replace(first, others=tuple(others))

    def _add(self, trial: Trial) -> None:
        candidate = self._plan.candidates[len(self._trials)]
        self._trials.append(replace(trial, repair=candidate.number, _title=candidate.title))

    def _try_with_enough_cells(self) -> None:
        try:
            self._try_repairs(self._plan.job, "Replaying your code as it is")
        except _NotShown:
            if self._plan.job_with_all_cells is None or self._trials:
                raise
            self._try_repairs(self._plan.job_with_all_cells, "Those cells were not enough. Replaying all that have run")

    def _try_repairs(self, job: Job, stage: str) -> None:
        original = self._replay(structs.replace(job, until=self._plan.fault), stage)
        summary = summarise(original.trace)
        found = summary.find(self._plan.fault)
        if found is None:
            raise _NotShown(self._without_the_fault(original))

        # A cell that fails as it is must not run on when it is repaired, or the replays would start from other weights.
        limits = job.backward_limits | {failure.cell: failure.backwards for failure in original.earlier_errors}
        job = structs.replace(job, backward_limits=limits, past=Milestone(found.backwards, original.seconds))
        baseline = Baseline(
            summary,
            found,
            reference=cache(partial(self._reference, job, Autograd.REFERENCE, "Working out the true gradients")),
            rounded_reference=cache(
                partial(self._reference, job, Autograd.ROUNDED_REFERENCE, "Measuring how much rounding can change them")
            ),
        )
        for candidate in self._plan.candidates:
            trial = self._try_repair(candidate, job, original, baseline)
            self._add(trial)
            if trial.verdict != Verdict.NOT_REPAIRED:
                return

    def _try_repair(self, candidate: Candidate, job: Job, original: Replay, baseline: Baseline) -> Trial:
        repaired = self._replay(candidate.applied_to(job), f"Replaying it with repair {candidate.number + 1}")
        if _may_have_failed_for_a_refusal(repaired):
            return _refused(repaired)
        if _has_failed_otherwise(repaired):
            unrepaired = original if original.error == repaired.error else baseline.reference()
            if isinstance(unrepaired, Replay) and unrepaired.error == repaired.error:
                remark = "That error is not the repair's doing: the replay runs into it without the repair too."
                raise _NotShown(_ended_early(repaired.error, remark, *self._new_errors(repaired)))
        return judge(candidate, repaired, baseline)

    def _reference(self, job: Job, autograd: Autograd, stage: str) -> Replay | Missing:
        """Return a run with the true gradients, or why there is none. The verdict then stands without it."""
        assert job.past is not None
        if not self._plan.has_reference:
            return Missing("autograd does not keep the changed tensor itself, so no run can give the true ones")
        half_of_time_left = (time.monotonic() + self._deadline) / 2
        try:
            run = self._replay(structs.replace(job, autograd=autograd), stage, half_of_time_left)
        except TimedOut:
            return Missing("the run to compare with took too long")
        except Crashed as crash:
            return Missing(f"the run to compare with ended with {crash}")
        is_stuck_at_fault = run.trace.notes.outcome == "autograd_error" and run.backwards <= job.past.backwards
        if is_stuck_at_fault or run.backwards < job.past.backwards:
            return Missing(
                "without the repair the program cannot get past the fault, so there are none to compare with"
            )
        return run

    def _replay(self, job: Job, stage: str, deadline: float | None = None) -> Replay:
        def tell(place: str) -> None:
            self._progress = Progress(stage, place, int(time.monotonic() - self._started_at))
            self._on_progress(self._progress)

        tell("starting Python")
        return replay_in(self._sandbox, job, self._deadline if deadline is None else deadline, self._stop, tell)

    def _without_the_fault(self, original: Replay) -> Trial:
        if _may_have_failed_for_a_refusal(original):
            return _refused(original)
        new_errors = self._new_errors(original)
        if original.error:
            return _ended_early(original.error, *new_errors)
        said = "The trial proves nothing: the replay did not show the fault without the repair."
        return Trial(Verdict.INCONCLUSIVE, new_errors[0] if new_errors else None, _sentences=(said, *new_errors))

    def _new_errors(self, run: Replay) -> list[str]:
        """Tell of the earlier cells that failed in a replay, and had not failed for the user."""
        failures = [failure for failure in run.earlier_errors if failure.cell not in self._plan.failed_cells]
        return [f"Before that, In[{failure.cell}] failed in the replay with {failure.error}" for failure in failures]


def _has_failed_otherwise(run: Replay) -> bool:
    return run.error is not None and run.trace.notes.outcome != "autograd_error"


def _may_have_failed_for_a_refusal(run: Replay) -> bool:
    """Tell whether a replay's error may be the sandbox's doing. Then it says nothing about the repair."""
    return run.refusal is not None and _has_failed_otherwise(run)


def _refused(run: Replay) -> Trial:
    reason = "A replay may not change your files"
    if run.refusal == run.error:
        return _ended_early(f"{run.error}\n{reason}.")
    return _ended_early(f"{run.error}\n{reason}, and this one was told: {run.refusal}")


def _ended_early(error: str | None, *remarks: str) -> Trial:
    said = f"The trial proves nothing: a replay ended early, in {error}"
    return Trial(Verdict.INCONCLUSIVE, error, _sentences=(said, *remarks))
