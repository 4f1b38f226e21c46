"""Finds the line at which memory that is shared with NumPy changes, by looking at it between the user's lines.

Tracing slows all Python code down, so it runs only while such memory is saved, and only until a budget is spent.
After that, and under a debugger, a change is placed between two known lines instead.
"""

import sys
from types import CodeType, FrameType
from typing import Any

from workbench.capture import compat
from workbench.capture.live.watch import Watch
from workbench.capture.parts import Parts, RecorderPart
from workbench.capture.program.sources import origin_of
from workbench.capture.tracebacks import STAND_IN
from workbench.trace.records import Change

_COST_OF_A_COMPARISON = 50_000
"""In bytes that could be compared in the same time."""


class LineTracer(RecorderPart):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._stacks = self._position.stacks
        self._silent = self._graphs.silent
        self._is_user: dict[CodeType, bool] = {}
        self._running_line: dict[int, int] = {}
        """For each traced frame, the first instruction of the line that it is running."""

    def update(self, frame: FrameType | None, site: int) -> None:
        """Start tracing if nobody else is, or else compare the memory now. Each call to torch does this while any is exposed."""
        is_tracing = self._stacks.tracer is not None and sys.gettrace() == self._on_call
        if is_tracing or self._silent.bytes_to_trace <= 0 or not self._silent.exposed:
            return
        if sys.gettrace() is None:
            self._start(frame)
            return
        self._silent.check_between_sites(self._possibly_changed(), site)
        for watch in self._silent.exposed:
            watch.checked_at = site

    def _start(self, frame: FrameType | None) -> None:
        self._running_line.clear()
        while frame is not None:
            self._running_line[id(frame)] = frame.f_lasti
            frame = frame.f_back
        self._stacks.tracer = self._on_line
        sys.settrace(self._on_call)

    def stop(self) -> None:
        self._stacks.tracer = None
        if sys.gettrace() == self._on_call:
            sys.settrace(None)

    def _possibly_changed(self) -> list[Watch]:
        self._silent.drop_dead_memory()
        watches = list(self._silent.exposed)
        self._silent.bytes_to_trace -= sum(_COST_OF_A_COMPARISON + watch.nbytes for watch in watches)
        return [watch for watch in watches if watch.may_have_changed()]

    def _is_users_code(self, frame: FrameType) -> bool:
        code = frame.f_code
        if code.co_name == STAND_IN:
            return False
        if code not in self._is_user:
            self._is_user[code] = origin_of(frame, self._stacks.find_cell).user
        return self._is_user[code]

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        if not self._is_users_code(frame):
            return None
        caller = frame.f_back
        while caller is not None and not self._is_users_code(caller):
            caller = caller.f_back
        if caller is not None:
            self._check_after_line(caller, caller.f_lasti)
        self._running_line[id(frame)] = frame.f_lasti
        return self._on_line if frame.f_trace is None else None

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> None:
        if self._stacks.tracer and self._is_users_code(frame):
            self._check_after_line(frame, self._running_line.pop(id(frame), frame.f_lasti))
            if event != "return":
                self._running_line[id(frame)] = frame.f_lasti

    def _check_after_line(self, frame: FrameType, lasti: int) -> None:
        """Compare the exposed memory, and put any change down to the line that has just run."""
        try:
            with compat.no_torch_function():
                watches = self._possibly_changed()
                if watches:
                    call = self._stacks.locate(frame, mark=False).call
                    site = self._position.loops.site(call.location(lasti))
                    change = Change(self._log.now(), site, "")
                    for watch in watches:
                        watch.note_if_changed(change, "numpy")
            if self._silent.bytes_to_trace <= 0 or not self._silent.exposed or not self._guard.active:
                self.stop()
        except Exception:
            self.stop()
            self._guard.stop_after_own_error()
