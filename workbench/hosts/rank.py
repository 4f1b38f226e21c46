"""Tells which rank of which run this process is, from the environment that its launcher has set."""

import os
import time
from typing import NamedTuple

from workbench.trace.records import Launch


class _Launcher(NamedTuple):
    """The environment variables that a launcher gives to each of its processes."""

    rank: str
    size: str
    job: tuple[str, ...]
    """Those that tell one of its runs from another."""


_TORCHRUN = _Launcher("RANK", "WORLD_SIZE", ("TORCHELASTIC_RUN_ID",))
_SCHEDULERS = (
    _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE",)),
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but only what `srun` starts has a step.
    _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
    _Launcher("PMI_RANK", "PMI_SIZE", ()),
)


def own_rank() -> int | None:
    """Return this process's place among those that `torchrun`, `srun` or `mpirun` has started."""
    launcher = _own_launcher()
    return None if launcher is None else _number(launcher.rank)


def own_launch() -> Launch | None:
    """Return what this process shares with the other ranks of its run, if it is a rank."""
    launcher = _own_launcher()
    if launcher is None:
        return None
    job = ".".join(os.environ.get(name, "") for name in launcher.job)
    return Launch(job, _number(launcher.size), time.time())


def _own_launcher() -> _Launcher | None:
    """Return the launcher that numbers this process. `torchrun` comes first, because a scheduler may have started it."""
    if _number(_TORCHRUN.rank) is not None:
        return _TORCHRUN
    for scheduler in _SCHEDULERS:
        is_one_of_several = _number(scheduler.size) not in (None, 1)
        if is_one_of_several and _number(scheduler.rank) is not None:
            return scheduler
    return None


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None
