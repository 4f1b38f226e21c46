"""Runs the replays of a plan, and compares them."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from threading import Event

import msgspec
import numpy as np
from msgspec import Struct, structs

from workbench.render.wording import trials
from workbench.trace.tables import Rows
from workbench.trial.plan import Plan, Replay

IN_REPLAY = "AUTOGRAD_WORKBENCH_REPLAY"
"""Set in the environment of a replay."""
TIME_LIMIT = 120.0
"""Seconds, for all the replays of a trial together."""


class Found(Struct):
    kind: str
    headline: str
    backward: int | None
    """The number of the backward that it is about."""


class Outcome(Struct):
    error: str | None
    findings: list[Found]
    trained: list[str]
    reached: list[str]
    ungraded: list[str]
    gradient_names: list[str] = []


@dataclass(frozen=True)
class Trial:
    """What trying a repair showed. docs/api.md describes the fields."""

    verdict: str
    error: str | None = None
    findings: tuple[str, ...] = ()
    without_gradient: tuple[str, ...] = ()
    gradient_difference: float | None = None

    def __str__(self) -> str:
        return trials.verdict(self.verdict, self.error, self.findings, self.without_gradient, self.gradient_difference)

    def __repr__(self) -> str:
        return str(self)


class _Ended(Exception):
    """A replay did not get to its end."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial


def run_trial(plan: Plan, timeout: float, stop: Event) -> Trial:
    deadline = time.monotonic() + timeout
    try:
        before, _ = _replay(plan.original, deadline, stop)
        alike = [found for found in before.findings if found.kind == plan.kind]
        if not alike:
            return Trial("inconclusive", before.error)
        # Under another seed the same fault may come in another iteration, and so have another headline.
        same = next((found for found in alike if found.headline == plan.headline), alike[0])
        at = same.backward if plan.has_reference else None
        after, gradients = _replay(structs.replace(plan.repaired, gradients_at=at), deadline, stop)
    except _Ended as ended:
        return ended.trial
    difference = None
    if gradients:
        with contextlib.suppress(_Ended):  # the verdict stands without it
            _, true = _replay(structs.replace(plan.original, gradients_at=at, copy_saves=True), deadline, stop)
            difference = _largest_difference(gradients, true)
    lost = [
        name
        for name in before.reached
        if name not in after.trained and (name in before.trained or name in after.ungraded)
    ]
    findings = tuple(found.headline for found in after.findings)
    verdict = "not_repaired" if after.error or findings else "repaired"
    return Trial(verdict, after.error, findings, () if after.error else tuple(lost), difference)


def _largest_difference(one: dict[str, Rows], other: dict[str, Rows]) -> float | None:
    shared = [name for name in one if name in other and one[name].shape == other[name].shape]
    return max((float(np.abs(one[name] - other[name]).max(initial=0)) for name in shared), default=None)


def _replay(job: Replay, deadline: float, stop: Event) -> tuple[Outcome, dict[str, Rows]]:
    with tempfile.TemporaryDirectory(prefix="autograd-workbench-") as name:
        folder = Path(name)
        (folder / "job.json").write_bytes(msgspec.json.encode(job))
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "MPLBACKEND": "agg",
            IN_REPLAY: "1",
        }
        with (folder / "log").open("wb") as log:
            command = [sys.executable, "-m", "workbench.trial.replay", name]
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, start_new_session=True
            )
        try:
            while process.poll() is None:
                if stop.wait(0.05) or time.monotonic() > deadline:
                    raise _Ended(Trial("interrupted" if stop.is_set() else "timed_out"))
        finally:
            _kill(process)
        if not (folder / "outcome.json").exists():
            said = (folder / "log").read_text(errors="replace").strip().rpartition("\n")[2]
            raise _Ended(Trial("inconclusive", f"exit status {process.returncode}: {said[-200:]}"))
        outcome = msgspec.json.decode((folder / "outcome.json").read_bytes(), type=Outcome)
        with np.load(folder / "gradients.npz") as arrays:
            return outcome, {name: arrays[f"arr_{index}"] for index, name in enumerate(outcome.gradient_names)}


def _kill(process: "subprocess.Popen[bytes]") -> None:
    """With whatever it has started, such as a DataLoader's workers."""
    if hasattr(os, "killpg"):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()
