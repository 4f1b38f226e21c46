"""Lets a replay make a folder that the user's own run has made already, where `os.mkdir` would raise."""

import os
from pathlib import Path
from typing import Any


def tolerate_those_made_since(began_at: float) -> None:
    """Have the first `mkdir` of each such folder succeed. A second one fails, as it did for the user."""
    real_mkdir = os.mkdir
    made: set[Path] = set()

    def mkdir(path: Any, *args: Any, **kwargs: Any) -> None:
        folder = Path(os.fsdecode(path)).absolute()
        try:
            real_mkdir(path, *args, **kwargs)
        except FileExistsError:
            if folder in made or not folder.is_dir() or folder.stat().st_ctime < began_at:
                raise
        made.add(folder)

    os.mkdir = mkdir
