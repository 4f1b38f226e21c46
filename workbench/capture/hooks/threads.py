"""Carries the mode to the threads on which the program runs parts of its forward pass.

A mode belongs to one thread. The engine hands it on to a GPU's backward thread, but a new Python thread has none. So it
is put on for `DataParallel`'s replicas, and for the threads and pool tasks that the user's own code starts. Daemon
threads and those of other libraries are left alone: they load data or write logs, and they never end.
"""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any

from workbench.capture import compat
from workbench.capture.hooks.patch import Function, Patch
from workbench.capture.hooks.tripwires import Tripwires
from workbench.capture.parts import Parts, RecorderPart
from workbench.capture.program.sources import origin_of
from workbench.capture.program.stacks import Location
from workbench.capture.tracebacks import start_at_users_frame

_ALWAYS_WATCHED = (compat.PARALLEL_APPLY, asyncio.to_thread.__code__)
"""The second may run as a task of its own, with none of the user's frames above it."""
_HANDING_ON = ("asyncio.base_events", "concurrent.futures.")
"""These modules submit a task on behalf of their caller."""


class Threads(RecorderPart):
    def __init__(self, parts: Parts, tripwires: Tripwires) -> None:
        super().__init__(parts)
        self._tripwires = tripwires
        self._mode = tripwires.mode
        self.patches = [
            Patch(threading.Thread, "start", self._around_start),
            Patch(ThreadPoolExecutor, "submit", self._around_submit),
        ]

    def _around_start(self, original: Function) -> Function:
        def start(thread: threading.Thread) -> Any:
            is_candidate = not getattr(thread, "_daemonic", True) and "run" not in vars(thread) and thread.ident is None
            location = self._guard.run(self._starting_location, sys._getframe(1)) if is_candidate else None
            if location is not None:
                vars(thread)["run"] = self._watched(thread.run, location, thread)
            return original(thread)

        return start

    def _around_submit(self, original: Function) -> Function:
        def submit(*args: Any, **kwargs: Any) -> Any:
            location = self._guard.run(self._starting_location, _on_whose_behalf(sys._getframe(1)))
            if location is not None and len(args) > 1:
                pool, task, *arguments = args
                args = (pool, self._watched(task, location), *arguments)
            return original(*args, **kwargs)

        return submit

    def _starting_location(self, frame: FrameType) -> Location | None:
        """Return where a thread or a task is being started, or None if it is not to be watched."""
        if not self._tripwires.is_recording_thread():
            return None
        if frame.f_code not in _ALWAYS_WATCHED and not origin_of(frame, self._position.stacks.find_cell).user:
            return None
        self._tripwires.wake(frame.f_lasti)
        self._position.assign_unseen_nodes()
        return self._position.stacks.locate(frame, mark=False)

    def _watched(self, task: Function, started_at: Location, thread: threading.Thread | None = None) -> Function:
        """Wrap a thread's `run` or a pool's task so that it runs with the mode."""
        entry = object()
        self._guard.watched_threads.add(entry)

        def run(*args: Any, **kwargs: Any) -> Any:
            if thread is not None:
                vars(thread).pop("run", None)  # the thread must not stay in a cycle with this function
            inserted = self._guard.active and compat.insert_mode(self._mode)
            if inserted:
                self._position.stacks.this_thread.started_at = started_at
                self._graphs.other_threads.begin_watching()
            try:
                return task(*args, **kwargs)
            except BaseException as error:
                start_at_users_frame(error)
                raise
            finally:
                if inserted:
                    self._position.stacks.this_thread.started_at = None
                    compat.remove_mode(self._mode)
                self._guard.watched_threads.discard(entry)

        return run


def _on_whose_behalf(frame: FrameType) -> FrameType:
    """Return the frame that asked for a task, which may have gone through `Executor.map` or `run_in_executor`."""
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(_HANDING_ON):
        frame = frame.f_back
    return frame
