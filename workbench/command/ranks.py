"""Several processes that train together: the names of their files."""

import glob
from pathlib import Path

from workbench.launch import own_rank


def own_path(path: Path) -> Path:
    """`run.rank1.trace` for `run.trace`."""
    return path if own_rank() is None else path.with_name(f"{path.stem}.rank{own_rank()}{path.suffix}")


def files_of(path: Path) -> list[Path]:
    """The file itself, or else those that the ranks wrote when they were given its name."""
    if path.exists() or not path.name:
        return [path]
    return sorted(path.parent.glob(f"{glob.escape(path.stem)}.rank[0-9]*{glob.escape(path.suffix)}")) or [path]
