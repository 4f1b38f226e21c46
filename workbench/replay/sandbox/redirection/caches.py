"""Moves the caches of compilers into the sandbox. They are written by child processes, which are not redirected."""

import contextlib
import getpass
import os
import shutil
from pathlib import Path

from workbench.replay.sandbox.redirection.scratch import LARGEST_COPY


def move_into(folder: Path) -> None:
    """Have this process use copies, so that it need not compile again what the user's run has compiled."""
    for variable, default in _defaults().items():
        cache = Path(os.environ.get(variable, default))
        copy = folder / variable.lower()
        with contextlib.suppress(OSError):  # without it the replay is only slower
            if not copy.exists() and _is_small(cache):
                shutil.copytree(cache, copy)
        os.environ[variable] = str(copy)


def _defaults() -> dict[str, Path]:
    user = "unknown"
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        user = getpass.getuser()
    return {
        "TORCHINDUCTOR_CACHE_DIR": Path(os.environ.get("TMPDIR", "/tmp"), f"torchinductor_{user}"),
        "TRITON_CACHE_DIR": Path.home() / ".triton" / "cache",
        "TORCH_EXTENSIONS_DIR": Path.home() / ".cache" / "torch_extensions",
    }


def _is_small(cache: Path) -> bool:
    size = 0
    for path in cache.rglob("*"):
        size += path.lstat().st_size
        if size > LARGEST_COPY:
            return False
    return True
