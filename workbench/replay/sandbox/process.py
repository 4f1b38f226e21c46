"""Starts a sandboxed process, waits for it, and clears up after it."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from threading import Event

from workbench.replay.sandbox.scratch import ScratchFolder

_SECONDS_BETWEEN_POLLS = 0.05
_LONGEST_LINE = 500
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "IPYTHONDIR")
"""Compilers write to these caches as child processes, which are not redirected."""
_REFUSED = re.compile(r"Permission denied|readonly database")
_MISSING = re.compile(r"No such file|does not exist|Directory nonexistent")


class Stopped(Exception):
    """The process was ended on request."""


class TimedOut(Exception):
    """The process was ended at its deadline."""


class Sandbox:
    """A process and its folder, which is the only place where it can write."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._scratch = ScratchFolder(folder)
        self._output = folder / "output"
        self._process: subprocess.Popen[bytes] | None = None

    @classmethod
    @contextlib.contextmanager
    def create(cls) -> Iterator["Sandbox"]:
        """Give a sandbox whose folder is removed afterwards. Its name is short, since sockets are made in it."""
        with tempfile.TemporaryDirectory(prefix="awb-", ignore_cleanup_errors=True) as name:
            sandbox = cls(Path(name).resolve())
            try:
                yield sandbox
            finally:
                sandbox.kill()

    def run(self, module: str, deadline: float, stop: Event, variables: dict[str, str]) -> int | None:
        """Run a module to its end, and return its exit status."""
        self.start(module, variables)
        return self.wait(deadline, stop, until=lambda: False)

    def start(self, module: str, variables: dict[str, str]) -> None:
        """Start a module with the folder as its argument, unless the process is still running."""
        if self._process is not None:
            return
        command = [sys.executable, "-m", "workbench.replay.sandbox", str(self.folder), module]
        environment = os.environ | self._variables() | variables
        with self._output.open("ab") as output:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment, start_new_session=True
            )

    def wait(self, deadline: float, stop: Event, until: Callable[[], bool]) -> int | None:
        """Wait for the process to end, and return its exit status. Return None as soon as `until` holds.

        Raises `Stopped` once `stop` is set, and `TimedOut` once `time.monotonic` passes the deadline.
        """
        process = self._process
        assert process is not None
        try:
            while process.poll() is None:
                if until():
                    return None
                if stop.wait(_SECONDS_BETWEEN_POLLS):
                    raise Stopped
                if time.monotonic() > deadline:
                    raise TimedOut
        except BaseException:
            self.kill()
            raise
        self.kill()
        return process.returncode

    def kill(self) -> None:
        """End the process and whatever it has started, such as a DataLoader's workers."""
        process = self._process
        self._process = None
        if process is None:
            return
        if hasattr(os, "killpg"):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.wait()

    def forget_changes(self) -> None:
        """Discard what has been written and printed, so that the next program finds the user's files as they are."""
        self._output.write_bytes(b"")
        with tempfile.TemporaryDirectory(dir=self.folder, ignore_cleanup_errors=True) as discarded:
            self._scratch.clear(Path(discarded))
        self._temporary_folder()

    def last_line(self) -> str:
        """Return the last thing that the process printed."""
        last = ""
        for line in self._printed_lines():
            last = line
        return last[:_LONGEST_LINE]

    def last_refusal(self) -> str | None:
        """Return the last printed line which shows that the sandbox got in the program's way, if there is one.

        Landlock tells only the refused process, so its message is all that there is to go by. A child process or a
        native library may also miss a file that exists only as a copy in the scratch folder.
        """
        written_names = self._scratch.written_names()
        refusal = None
        for line in self._printed_lines():
            misses_a_copy = _MISSING.search(line) and not written_names.isdisjoint(re.split(r"""[\s/\\'":,]""", line))
            if misses_a_copy or _REFUSED.search(line):
                refusal = line[:_LONGEST_LINE]
        return refusal

    def _printed_lines(self) -> Iterator[str]:
        with self._output.open(encoding="utf-8", errors="replace") as output:
            yield from (line.strip() for line in output if line.strip())

    def _variables(self) -> dict[str, str]:
        variables = {name: str(self.folder / name.lower()) for name in _CACHE_VARIABLES}
        return variables | {
            "TMPDIR": str(self._temporary_folder()),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUNBUFFERED": "1",
            "PYTHONIOENCODING": "utf-8:backslashreplace",
            "LANGUAGE": "en",  # for `last_refusal`
        }

    def _temporary_folder(self) -> Path:
        """Return the copy of the usual one: there native code can write, and Python still finds the user's files."""
        if sys.platform != "linux":
            return self.folder  # on macOS the copy's path would be too long for a socket
        return self._scratch.for_changing(Path(tempfile.gettempdir()).resolve())
