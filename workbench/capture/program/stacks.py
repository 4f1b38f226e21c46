"""Turns the running stack into a site, in a time that does not depend on the stack's depth.

Walking every frame for every operation would cost more than small operations do, and frames cannot be remembered:
holding one keeps its tensors alive, and its id is reused by the next call. So a frame is marked instead, through the one
attribute that it lets us set. `f_trace` means nothing while no tracer runs, and a debugger's own function is passed on.
The mark says which chain of calls led to the frame, and its absence says that the call is a new one.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import PurePath
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any

from workbench.capture import compat
from workbench.capture.log import Log
from workbench.capture.program.bytecode import Bytecode
from workbench.capture.program.sources import CellFinder, Provenance, origin_of, read_source
from workbench.capture.tracebacks import STAND_IN
from workbench.trace.records import Frame

Tracer = Callable[[FrameType, str, Any], Any]

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

# Everything on one line, so that the copy made for a place has that place's line number throughout.
_FORWARD = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


class Call:
    """One function, as reached by one chain of calls. An instance is the mark on that function's frames."""

    __slots__ = ("bytecode", "caller", "depth", "origin", "places", "stacks", "valid_for")

    def __init__(self, stacks: "Stacks", caller: "Place | None", bytecode: Bytecode, origin: Provenance) -> None:
        self.stacks = stacks
        self.caller = caller
        self.bytecode = bytecode
        self.origin = origin
        self.depth: int = caller.call.depth + 1 if caller else 0
        self.places: dict[int, Place] = {}
        # A generator may be resumed from anywhere, so its mark does not vouch for the frames above it.
        self.valid_for = None if bytecode.code.co_flags & _RESUMABLE else stacks

    def __call__(self, frame: FrameType, event: str, arg: Any) -> None:
        if self.stacks.tracer:
            self.stacks.tracer(frame, event, arg)

    def __bool__(self) -> bool:
        """A debugger that steps out into a frame traces it only if its `f_trace` is false."""
        return False

    def place(self, lasti: int) -> "Place":
        place = self.places.get(lasti)
        if place is None:
            offset = self.bytecode.instruction(lasti)
            place = self.places[lasti] = self.places.setdefault(offset, Place(self, offset))
        return place


class _MarkOverTracer:
    """The mark on a frame that somebody is tracing."""

    def __init__(self, call: Call, tracer: Tracer) -> None:
        self.call = call
        self.tracer = tracer

    def __call__(self, frame: FrameType, event: str, arg: Any) -> "_MarkOverTracer":
        self.tracer = self.tracer(frame, event, arg) or self.tracer
        return self


class Place:
    """One instruction of a `Call`: the live counterpart of a site."""

    def __init__(self, call: Call, offset: int) -> None:
        self.call = call
        self.offset = offset
        self.callees: dict[int, Call] = {}
        self.site = -1
        """Set by `Loops.site`, once something has happened here."""
        self.moves: dict[Place, dict[int, tuple[Any, ...]]] = {}
        """Kept by `Loops`: what going from here to another place means."""
        self.forward: Callable[[Any, Any, Any], Any] | None = None
        self.special = False
        """Whether calls here need more than the usual logging. Kept by the mode."""

    @cached_property
    def chain(self) -> "tuple[Place, ...]":
        """The places of the whole stack, outermost first."""
        chain: list[Place] = []
        place: Place | None = self
        while place:
            chain.append(place)
            place = place.call.caller
        return tuple(reversed(chain))

    def caller_of(self, file: str, function: str) -> "Place | None":
        """Where the innermost running function of that name in torch was called."""
        return self._callers.get((file, function))

    @cached_property
    def _callers(self) -> "dict[tuple[str, str], Place | None]":
        found: dict[tuple[str, str], Place | None] = {}
        for call in (place.call for place in self.chain):
            code, caller = call.bytecode.code, call.caller
            if call.origin.internal:
                found[PurePath(code.co_filename).name, code.co_name] = caller
            # From torch 2.14 on `Function.apply` has no frame, and only the `forward` that it calls shows.
            if compat.is_custom_forward(code) and not (caller and caller.call.bytecode.code.co_name == "apply"):
                found[compat.CUSTOM_FUNCTION] = caller
        return found


class Stacks:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.stop: CodeType | None = None
        """The code that runs the recorded code. Its frame and those above it are left out."""
        self.find_cell: CellFinder | None = None
        self.tracer: Tracer | None = None
        self.kept = 0
        """How many frames of the last located stack, from the outside, had been seen before."""
        self._roots: dict[int, Call] = {}
        self._known: dict[int, tuple[Bytecode, Provenance]] = {}

    def locate(self, frame: FrameType, mark: bool = True) -> Place:
        unknown: list[FrameType] = []
        place = None
        current: FrameType | None = frame
        while current is not None:
            call: Any = current.f_trace
            if type(call) is Call and call.valid_for is self:
                place = call.places.get(current.f_lasti) or call.place(current.f_lasti)
                break
            if current.f_code is self.stop and unknown:
                break
            unknown.append(current)
            current = current.f_back
        kept = place.call.depth + 1 if place else 0
        for current in reversed(unknown):
            call = (place.callees if place else self._roots).get(id(current.f_code))
            if call is None:
                call = self._call(place, current)
            found: Any = current.f_trace
            if found is None:
                if mark:
                    current.f_trace = call
            elif self._mark_again(current, call, mark) and kept == call.depth:
                kept += 1
            place = call.places.get(current.f_lasti) or call.place(current.f_lasti)
        self.kept = kept
        assert place is not None
        return place

    def locate_traceback(self, entry: TracebackType | None) -> Place | None:
        place = None
        while entry is not None:
            if entry.tb_frame.f_code is not self.stop and entry.tb_frame.f_code.co_name != STAND_IN:
                place = self._call(place, entry.tb_frame).place(entry.tb_lasti)
            entry = entry.tb_next
        return place

    def _mark_again(self, frame: FrameType, call: Call, mark: bool) -> bool:
        """Mark a frame whose `f_trace` is taken. True if it was ours."""
        found: Any = frame.f_trace
        if type(found) is _MarkOverTracer:
            ours = found.call.stacks is self
            if mark:
                found.call = call
            return ours
        if mark:
            frame.f_trace = call if type(found) is Call else _MarkOverTracer(call, found)
        return type(found) is Call and found.stacks is self

    def _call(self, caller: Place | None, frame: FrameType) -> Call:
        key, callees = id(frame.f_code), caller.callees if caller else self._roots
        if key not in self._known:
            self._known[key] = Bytecode(frame.f_code), origin_of(frame, self.find_cell)
        if key not in callees:
            callees[key] = Call(self, caller, *self._known[key])
        return callees[key]

    def unmark(self, frame: FrameType | None) -> None:
        while frame is not None:
            found: Any = frame.f_trace
            if type(found) in (Call, _MarkOverTracer):
                frame.f_trace = None if type(found) is Call else found.tracer
            frame = frame.f_back

    def frames(self, place: Place) -> tuple[int, ...]:
        """A place's stack as frames of the trace. A program that is itself installed counts as the user's."""
        adopted = not any(link.call.origin.user for link in place.chain)
        return tuple(self.frame(link.call, link.offset, adopted) for link in place.chain)

    def frame(self, call: Call, offset: int, adopted: bool = False) -> int:
        source, shift, user, internal = call.origin
        if adopted and not internal and "-packages" in source.name:
            source, user = read_source(source.name), True
        line, end_line, column, end_column = call.bytecode.position(offset)
        index = self.log.intern(self.log.notes.sources, source)
        function = call.bytecode.code.co_qualname
        frame = Frame(index, function, user, line + shift, end_line + shift, column, end_column)
        return self.log.intern(self.log.notes.frames, frame)


def live_frames(place: Place, frame: FrameType) -> Iterator[tuple[Place, FrameType]]:
    """Pair the stack that was just located with its frames, innermost first."""
    current: FrameType | None = frame
    for link in reversed(place.chain):
        assert current is not None
        yield link, current
        current = current.f_back


def stand_in_for(frame: FrameType) -> Callable[[Any, Any, Any], Any]:
    """A caller that `warnings` cannot tell from the one that the mode displaced: same file, line and registry."""
    if frame.f_code.co_name == "handle_torch_function":
        # The function that deferred to the mode is about to be called again, so the stand-in is for its caller.
        frame = (frame.f_back and frame.f_back.f_back) or frame
    code = _FORWARD.replace(co_filename=frame.f_code.co_filename, co_firstlineno=frame.f_lineno or 1, co_name=STAND_IN)
    return FunctionType(code, frame.f_globals)
