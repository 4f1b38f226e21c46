"""Runs cells or a script again, recorded, in a process that leaves the user's files alone."""

import contextlib
import shlex
from collections.abc import Callable
from pathlib import Path
from threading import Event
from typing import NamedTuple

import msgspec

from workbench.errors import WorkbenchError
from workbench.replay.gradients import Gradients
from workbench.replay.job import (
    ENDING_FILE,
    GRADIENTS_FILE,
    JOB_FILE,
    PROGRESS_FILE,
    STATUS_FILE,
    TRACE_FILE,
    CellError,
    Ending,
    Status,
    read_message,
    write_message,
)
from workbench.replay.job import Job as Job
from workbench.replay.sandbox.enforcement import is_enforced
from workbench.replay.sandbox.process import Sandbox
from workbench.trace import file
from workbench.trace.records import Source
from workbench.trace.trace import Trace

IN_REPLAY = "AUTOGRAD_WORKBENCH_REPLAY"
"""Set in the environment of a replay."""

_VARIABLES = {IN_REPLAY: "1", "MPLBACKEND": "agg", "PYTHONHASHSEED": "0"}
_LONGEST_PREVIEW = 80


class Replay(NamedTuple):
    trace: Trace
    error: str | None
    """What the script or the last cell raised."""
    earlier_errors: list[CellError]
    refusal: str | None
    """A line of the output which shows that the sandbox kept the program from a file."""
    gradients: Gradients
    was_cut_short: bool
    """Whether it was ended early, because it had shown all that its job asked for."""
    backwards: int
    """How many backwards of the script or the last cell succeeded."""
    seconds: float
    """How long the script or the last cell ran."""


class Crashed(WorkbenchError):
    """A replay's process ended without leaving a trace."""


def announcement(job: Job, opening: str) -> str:
    """Return what the user is told before a replay starts: what will run, and what that can change."""
    if is_enforced():
        files = "Your files stay as they are: what a replay writes goes to a scratch folder, or is refused."
    else:
        files = (
            "Warning: this system cannot protect your files. What a replay writes from Python or with torch.save "
            "goes to a scratch folder, but other programs and native libraries can change your files."
        )
    heading = f"{opening} {files} Other side effects, such as network requests, happen again."
    cells = [f"{cell.name}  {_first_line_of_code(cell)}" for cell in job.cells]
    command = ["-m", *job.argv] if job.is_module else job.argv
    parts = cells if cells else [shlex.join(command)]
    text = "\n  ".join([heading, *parts])
    return text.encode(errors="backslashreplace").decode()


def replay(job: Job, deadline: float, stop: Event) -> Replay:
    """Run one job in a sandbox of its own. Raises `Crashed`, or the sandbox's `Stopped` or `TimedOut`."""
    with Sandbox.create() as sandbox:
        return replay_in(sandbox, job, deadline, stop, on_progress=lambda place: None)


def replay_in(sandbox: Sandbox, job: Job, deadline: float, stop: Event, on_progress: Callable[[str], None]) -> Replay:
    """Run a job in a sandbox that may have run others, which spares importing torch again.

    Meanwhile `on_progress` is told again and again where the replay is, as in "In[3], 120 backwards".
    """
    folder = sandbox.folder

    def has_exited() -> bool:
        on_progress(_last_progress(folder))
        return (folder / STATUS_FILE).exists()

    sandbox.forget_changes()
    for name in (PROGRESS_FILE, ENDING_FILE, STATUS_FILE):
        (folder / name).unlink(missing_ok=True)
    write_message(folder / JOB_FILE, job)
    sandbox.start("workbench.replay.inside.worker", _VARIABLES)
    status = sandbox.wait(deadline, stop, until=has_exited)
    if status is None:
        status = read_message(folder / STATUS_FILE, Status).code

    refusal = sandbox.last_refusal()
    if not (folder / ENDING_FILE).exists():
        raise Crashed(f"exit status {status}: {refusal or sandbox.last_line()}")
    ending = read_message(folder / ENDING_FILE, Ending)
    return Replay(
        trace=file.read(folder / TRACE_FILE),
        error=ending.error,
        earlier_errors=ending.earlier_errors,
        refusal=refusal,
        gradients=msgspec.msgpack.decode((folder / GRADIENTS_FILE).read_bytes(), type=Gradients),
        was_cut_short=ending.was_cut_short,
        backwards=ending.backwards,
        seconds=ending.seconds,
    )


def _last_progress(folder: Path) -> str:
    with contextlib.suppress(FileNotFoundError, IndexError):
        return (folder / PROGRESS_FILE).read_text().splitlines()[-1]
    return "starting Python"


def _first_line_of_code(cell: Source) -> str:
    for line in cell.text.splitlines():
        code = line.strip()
        if code and not code.startswith(("%%", "#")):
            return code[:_LONGEST_PREVIEW]
    return ""
