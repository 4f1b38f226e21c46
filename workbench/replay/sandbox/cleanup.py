"""Sees to it that no process and no file of a sandbox outlives it."""

import contextlib
import os
import shutil
import signal
import stat
import time
from pathlib import Path

import psutil

from workbench.replay.sandbox import linux
from workbench.replay.sandbox.linux import Setting

_SECONDS_BETWEEN_POLLS = 0.02
_SECONDS_TO_DIE = 10.0
"""A process that is stuck in a driver or on a network's disk may never die."""


def continue_in_kept_child(folder: Path) -> None:
    """Fork, and return in the child. This process stays behind to clear up, even if the sandbox's owner is killed.

    A daemon leaves its parent and its session. Both processes adopt such orphans, which keeps them among their descendants.
    """
    owner = os.getppid()
    linux.configure(Setting.ADOPT_ORPHANS, 1)
    child = os.fork()
    if child == 0:
        os.setsid()
        linux.configure(Setting.ADOPT_ORPHANS, 1)
        linux.configure(Setting.SIGNAL_AT_DEATH_OF_PARENT, signal.SIGKILL)
        return
    while os.getppid() == owner:
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            end_descendants(os.getpid())
            code = os.waitstatus_to_exitcode(status)
            os._exit(code if code >= 0 else 128 - code)
        time.sleep(_SECONDS_BETWEEN_POLLS)
    end_descendants(os.getpid())
    remove_folder(folder)
    os._exit(1)


def end_descendants(ancestor: int) -> None:
    """Kill all the processes that one has started, however indirectly, and wait until they are gone."""
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while (running := _running_descendants(ancestor)) and time.monotonic() < deadline:
        for process in running:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(_SECONDS_BETWEEN_POLLS)


def _running_descendants(ancestor: int) -> list[psutil.Process]:
    running = []
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in psutil.Process(ancestor).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    running.append(process)
    return running


def remove_folder(folder: Path) -> None:
    """Remove a folder with all that a program has left in it, such as folders that nobody may enter.

    `TemporaryDirectory` does that too, but before Python 3.11.8 it follows links, and changes their targets' permissions.
    """
    for parent, names, _ in os.walk(folder):
        for name in names:
            inner = Path(parent, name)
            with contextlib.suppress(OSError):
                if not inner.is_symlink():
                    inner.chmod(stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)
