"""Names the files of several processes that train together, and finds those of their last run."""

import glob
from pathlib import Path
from typing import NamedTuple

from workbench.files import explaining_failure
from workbench.findings.words import listed
from workbench.hosts.rank import own_rank
from workbench.trace import file
from workbench.trace.trace import Trace


class LastRun(NamedTuple):
    traces: list[Trace]
    remarks: list[str]
    """Which files were left out, and how many are missing."""


def own_path(path: Path) -> Path:
    """Return the path that this rank writes to, such as `run.rank1.trace` for `run.trace`."""
    rank = own_rank()
    if rank is None:
        return path
    return path.with_name(f"{path.stem}.rank{rank}{path.suffix}")


def read_last_run(path: Path) -> LastRun:
    """Read the traces of the last run that was given this name. Earlier runs may have left other files beside them."""
    traces = {found: file.read(found) for found in _files_of(path)}
    newest = traces[max(traces, key=lambda found: _written_at(found, traces[found]))]
    kept = {found: trace for found, trace in traces.items() if _run_of(trace) == _run_of(newest)}
    remarks = []
    if left_out := [found.name for found in traces if found not in kept]:
        remarks.append(f"Left out, because an earlier run wrote there: {listed(left_out)}.")
    launch = newest.notes.launch
    if path not in kept and launch and launch.size and len(kept) < launch.size:
        remarks.append(f"Only {len(kept)} of the run's {launch.size} ranks left a trace.")
    return LastRun(list(kept.values()), remarks)


def are_of_one_job(traces: list[Trace]) -> bool:
    """Tell whether these can be different ranks of one run."""
    ranks = {trace.notes.rank for trace in traces}
    return None not in ranks and len(ranks) == len(traces) and len(set(map(_run_of, traces))) == 1


def _files_of(path: Path) -> list[Path]:
    """Return the file itself, and those that ranks wrote when they were given its name."""
    if not path.name:
        return [path]
    pattern = f"{glob.escape(path.stem)}.rank[0-9]*{glob.escape(path.suffix)}"
    with explaining_failure("read", path):
        is_there = path.exists()
        rank_files = sorted(path.parent.glob(pattern))
    return [path, *rank_files] if is_there or not rank_files else rank_files


def _written_at(path: Path, trace: Trace) -> float:
    """Return when a trace was written. Its own word counts first, since a copy of a file has a new date."""
    launch = trace.notes.launch
    return path.stat().st_mtime if launch is None else launch.ended


def _run_of(trace: Trace) -> object:
    """Return a value that the traces of one run share."""
    launch = trace.notes.launch
    if launch is None:
        return trace.notes.rank is None
    return launch.job, launch.size
