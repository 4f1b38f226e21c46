"""Turns the running stack into a site, in a time that does not depend on the stack's depth.

Walking every frame for every operation would cost more than small operations do, and frames cannot be remembered:
holding one keeps its tensors alive, and its id is reused by the next call. So a frame is marked instead, through the one
attribute that it lets us set. `f_trace` means nothing while no tracer runs, and a debugger's own function is passed on.
The mark says which chain of calls led to the frame, and its absence says that the call is a new one.

A stack on another thread is continued with the one that it works for: that of the backward which waits for a GPU's thread,
or that which started the thread. So a hook or a replica has the same chain of calls as it would have on one thread.

A recursive model has a new chain of calls for each shape of input, so chains cannot be kept without end. Once a budget
is spent, a new chain is shortened: the calls between the outermost and the innermost run of a function are omitted, and one
made-up frame stands for them. `main > tree > tree > tree > tree` becomes `main > tree > … > tree`.
"""

import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property, partial
from itertools import takewhile
from pathlib import PurePath
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any, NamedTuple

from workbench.capture import compat
from workbench.capture.log import Log
from workbench.capture.program.bytecode import Bytecode
from workbench.capture.program.edited_files import find_in_file
from workbench.capture.program.sources import CellFinder, CodeOrigin, origin_of, read_source
from workbench.capture.tracebacks import STAND_IN, WIRE_FILES
from workbench.trace.records import Frame, Source

Tracer = Callable[[FrameType, str, Any], Any]

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

# Everything on one line, so that the copy made for a location has that location's line number throughout.
_FORWARD = (lambda function, args, kwargs: function(*args, **kwargs)).__code__

NESTED_FRAMES = 4_000
"""The budget of one recording: the summed depths of the nested calls whose chains are kept whole."""


class Function(NamedTuple):
    """What is known of a code object, wherever it is called from."""

    bytecode: Bytecode
    origin: CodeOrigin


_OMITTED = Function(
    Bytecode(_FORWARD.replace(co_name="…", co_qualname="…", co_firstlineno=1)),
    CodeOrigin(Source("<omitted calls>"), 0, user=False, internal=True),
)


class Call:
    """One function, as reached by one chain of calls. An instance is the mark on that function's frames."""

    __slots__ = (
        "bytecode",
        "caller",
        "depth",
        "is_module_entry",
        "is_shortened",
        "locations",
        "notable_callers",
        "origin",
        "stacks",
        "valid_for",
    )

    def __init__(self, stacks: "Stacks", caller: "Location | None", function: Function) -> None:
        self.stacks = stacks
        self.caller = caller
        self.bytecode = function.bytecode
        self.origin = function.origin
        self.is_shortened: bool = function is _OMITTED or (caller is not None and caller.call.is_shortened)
        """Whether some calls were omitted from the chain."""
        self.is_module_entry = function.bytecode.code is compat.MODULE_ENTRY
        self.notable_callers = self._find_notable_callers()
        self.depth: int = caller.call.depth + 1 if caller else 0
        self.locations: dict[int, Location] = {}
        # A generator may be resumed from anywhere, so its mark does not vouch for the frames above it.
        self.valid_for = None if self.bytecode.code.co_flags & _RESUMABLE else stacks

    def _find_notable_callers(self) -> "dict[tuple[str, str], Location | None]":
        """Return where each of `compat.NOTABLE_FUNCTIONS` that is running was last called."""
        code, caller = self.bytecode.code, self.caller
        found = caller.call.notable_callers if caller else {}
        name = (PurePath(code.co_filename).name, code.co_name)
        name = compat.OVERRIDES.get(name, name)
        if self.origin.internal and name in compat.NOTABLE_FUNCTIONS:
            found = {**found, name: caller}
        # From torch 2.14 on `Function.apply` has no frame, and only the `forward` that it calls shows.
        if compat.is_custom_forward(code) and not (caller and caller.call.bytecode.code.co_name == "apply"):
            found = {**found, compat.CUSTOM_FUNCTION: caller}
        return found

    def __call__(self, frame: FrameType, event: str, arg: Any) -> None:
        if self.stacks.tracer:
            self.stacks.tracer(frame, event, arg)

    def __bool__(self) -> bool:
        """Return False, because a debugger that steps out into a frame traces it only if its `f_trace` is false."""
        return False

    def frame_from(self, frame: FrameType | None) -> FrameType | None:
        """Return the frame that has this mark, at or above one that was just located."""
        while frame is not None:
            mark: Any = frame.f_trace
            if mark is self or (type(mark) is _MarkOverTracer and mark.call is self):
                break
            frame = frame.f_back
        return frame

    def location(self, lasti: int) -> "Location":
        """Return the location for a frame's `f_lasti`. Several of those can stand for one instruction."""
        if lasti not in self.locations:
            offset = self.bytecode.instruction(lasti)
            self.locations[lasti] = self.locations.setdefault(offset, Location(self, offset))
        return self.locations[lasti]


class _MarkOverTracer:
    """The mark on a frame that somebody is tracing."""

    def __init__(self, call: Call, tracer: Tracer) -> None:
        self.call = call
        self.tracer = tracer

    def __call__(self, frame: FrameType, event: str, arg: Any) -> "_MarkOverTracer":
        self.tracer = self.tracer(frame, event, arg) or self.tracer
        return self


class Location:
    """One instruction of a `Call`: the live counterpart of a site."""

    def __init__(self, call: Call, offset: int) -> None:
        self.call = call
        self.offset = offset
        self.callees: dict[int, Call] = {}
        self.last_callee = call
        self.last_code: CodeType | None = None
        """The code of `last_callee`. Most locations always call the same function, and this spares them a look-up."""
        self.site = -1
        """Set by `Loops.site`, once something has happened here."""
        self.transitions: dict[Location, dict[int, tuple[Any, ...]]] = {}
        """Kept by `Loops`: what going from here to another location means."""
        self.forward: Callable[[Any, Any, Any], Any] | None = None
        """The function through which the mode makes the calls from here: see `stand_in_for`."""
        self.stand_in: CodeType | None = None
        self.needs_extra_logging = False
        """Whether calls here need more than the usual logging. Kept by the mode."""

    @cached_property
    def chain(self) -> "tuple[Location, ...]":
        """The locations of the whole stack, outermost first."""
        chain: list[Location] = []
        location: Location | None = self
        while location:
            chain.append(location)
            location = location.call.caller
        return tuple(reversed(chain))

    def caller_of(self, file: str, function: str) -> "Location | None":
        """Return where the innermost running function of that name in torch was called."""
        return self.call.notable_callers.get((file, function))


class _ThisThread(threading.local):
    started_at: Location | None = None
    """Where the program started this thread or its task, if it is being watched."""


class Stacks:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.stop: CodeType | None = None
        """The code that runs the recorded code. Its frame and those above it are left out."""
        self.find_cell: CellFinder | None = None
        self.tracer: Tracer | None = None
        self.on_module_call: Callable[[FrameType, int], None] = lambda frame, depth: None
        """Is given each new frame of `Module.__call__`, with its depth."""
        self.known_depth = 0
        """How many frames of the last located stack, from the outside, had been seen before."""
        self.backward_thread: int | None = None
        """The thread that has started a backward, and waits while the engine's own threads run it."""
        self.this_thread = _ThisThread()
        self._roots: dict[int, Call] = {}
        self._by_code_id: dict[int, tuple[Function, weakref.ref[CodeType]]] = {}
        self._by_content: dict[tuple[CodeType, str, CodeOrigin], Function] = {}
        self._omissions: dict[Hashable, Location] = {}
        self._frame_ids: dict[tuple[Bytecode, int, bool], int] = {}
        self._budget = NESTED_FRAMES

    def restart(self, stop: CodeType | None, find_cell: CellFinder | None) -> None:
        """Begin a recording, and forget the calls of earlier ones. What is known of the functions in files stays."""
        self.stop = stop
        self.find_cell = find_cell
        for known in (self._roots, self._by_code_id, self._omissions, self._frame_ids):
            known.clear()
        self._by_content = {key: each for key, each in self._by_content.items() if each.origin.source.cell is None}
        self._budget = NESTED_FRAMES

    def locate(self, frame: FrameType, mark: bool = True) -> Location:
        """Return the location of a frame, and set `known_depth`. Only the frames up to the nearest mark are looked at."""
        # This runs for nearly every call to torch, and each attribute of a frame is slow to read, so it reads each once.
        unmarked: list[tuple[FrameType, CodeType, object]] = []
        location = None
        current: FrameType | None = frame
        while current is not None:
            found: Any = current.f_trace
            if type(found) is Call and found.valid_for is self:
                location = found.locations.get(current.f_lasti) or found.location(current.f_lasti)
                break
            code = current.f_code
            if code is self.stop and unmarked:
                break
            if code.co_filename not in WIRE_FILES:
                unmarked.append((current, code, found))
            current = current.f_back or self.frame_above_thread(current)
        else:
            location = self.this_thread.started_at
        known_depth = location.call.depth + 1 if location else 0
        while unmarked:
            current, code, found = unmarked.pop()
            if location is not None and location.last_code is code:
                call = location.last_callee
            else:
                callees = location.callees if location else self._roots
                call = callees[id(code)] if id(code) in callees else self._call(location, current)
                if location is not None:
                    location.last_callee, location.last_code = call, call.bytecode.code
            if call.is_module_entry:
                self.on_module_call(current, call.depth)
            if found is None:
                if mark:
                    current.f_trace = call
            elif found is call and code.co_flags & inspect.CO_COROUTINE:  # the event loop resumes it from new frames
                known_depth = call.depth + 1
            elif self._mark_again(current, call, mark) and known_depth == call.depth:
                known_depth += 1
            try:
                location = call.locations[current.f_lasti]
            except KeyError:
                location = call.location(current.f_lasti)
        self.known_depth = known_depth
        assert location is not None
        return location

    def frame_above_thread(self, outermost: FrameType) -> FrameType | None:
        """Return the frame that waits for one of the engine's threads, given the outermost frame of any thread."""
        if self.backward_thread is None or threading.get_ident() in (self.backward_thread, self.log.thread):
            return None
        if outermost.f_code.co_name == "_bootstrap":  # a thread of Python's own
            return None
        engine_entry = None
        frame = sys._current_frames().get(self.backward_thread)
        while frame is not None:
            if frame is outermost:  # the caller has come this way already
                return None
            if frame.f_code.co_name == compat.ENGINE_ENTRY[1]:
                engine_entry = frame
            frame = frame.f_back
        return engine_entry

    def whereabouts(self) -> tuple[Location, FrameType]:
        """Return a location and a frame from which the user's variables can be reached.

        It is not the caller's own frame: in one of its variables that would be a cycle, and keep the user's tensors alive.
        """
        frame = sys._getframe(2)
        return self.locate(frame, mark=False), frame

    def locate_traceback(self, entry: TracebackType | None) -> Location | None:
        """Return the location at which a traceback ends."""
        location = None
        while entry is not None:
            if entry.tb_frame.f_code is not self.stop and entry.tb_frame.f_code.co_name != STAND_IN:
                location = self._call(location, entry.tb_frame).location(entry.tb_lasti)
            entry = entry.tb_next
        return location

    def _mark_again(self, frame: FrameType, call: Call, mark: bool) -> bool:
        """Mark a frame whose `f_trace` is taken. Return whether it had our mark already."""
        found: Any = frame.f_trace
        if type(found) is _MarkOverTracer:
            ours = found.call.stacks is self
            if mark:
                found.call = call
            return ours
        if mark:
            frame.f_trace = call if type(found) is Call else _MarkOverTracer(call, found)
        return type(found) is Call and found.stacks is self

    def _call(self, caller: Location | None, frame: FrameType) -> Call:
        """Return the call that a frame is, given the location that it was called from."""
        function = self.function(frame)
        key = id(function.bytecode.code)
        callees = caller.callees if caller else self._roots
        if key in callees:
            return callees[key]
        outermost = _outermost_run(function, caller)
        if caller and outermost and self._budget <= 0:
            callees[key] = self._shortened_call(function, caller, outermost)
        else:
            callees[key] = Call(self, caller, function)
            if outermost:
                self._budget -= callees[key].depth
        return callees[key]

    def _shortened_call(self, function: Function, caller: Location, outermost: Location) -> Call:
        """Return a call whose chain omits all between `outermost` and itself, but still knows what runs around it."""
        notable = caller.call.notable_callers
        key = (outermost, frozenset(notable), _user_instruction(notable.get(compat.CUSTOM_FUNCTION)))
        if key not in self._omissions:
            omitted = Call(self, outermost, _OMITTED)
            omitted.notable_callers = notable
            self._omissions[key] = omitted.location(0)
        omission = self._omissions[key]
        code_id = id(function.bytecode.code)
        if code_id not in omission.callees:
            omission.callees[code_id] = Call(self, omission, function)
        return omission.callees[code_id]

    def function(self, frame: FrameType) -> Function:
        """Return what is known of a frame's code. Text that is compiled again and again is one function."""
        code = frame.f_code
        if id(code) not in self._by_code_id:
            origin = origin_of(frame, self.find_cell)
            positions = None
            if origin.user and origin.source.cell is None:
                source, positions = find_in_file(frame, origin.source)
                origin = origin._replace(source=source)
            content = (code, code.co_qualname, origin)
            if content not in self._by_content:
                self._by_content[content] = Function(Bytecode(code, positions), origin)
            forget = partial(self._by_code_id.pop, id(code))
            self._by_code_id[id(code)] = (self._by_content[content], weakref.ref(code, forget))
        function, _ = self._by_code_id[id(code)]
        return function

    def unmark(self, frame: FrameType | None) -> None:
        """Take the marks off a frame and all those above it."""
        while frame is not None:
            found: Any = frame.f_trace
            if type(found) in (Call, _MarkOverTracer):
                frame.f_trace = None if type(found) is Call else found.tracer
            frame = frame.f_back

    def frames(self, location: Location) -> tuple[int, ...]:
        """Return a location's stack as frames of the trace. A program that is itself installed counts as the user's."""
        is_installed_program = not any(outer.call.origin.user for outer in location.chain)
        return tuple(self.frame(outer.call, outer.offset, is_installed_program) for outer in location.chain)

    def frame(self, call: Call, offset: int, is_installed_program: bool = False) -> int:
        """Return the trace's frame for an instruction."""
        key = (call.bytecode, offset, is_installed_program)
        if key not in self._frame_ids:
            self._frame_ids[key] = self.log.intern(
                self.log.notes.frames, self._describe(call, offset, is_installed_program)
            )
        return self._frame_ids[key]

    def _describe(self, call: Call, offset: int, is_installed_program: bool) -> Frame:
        source, shift, user, internal = call.origin
        if is_installed_program and not internal and "-packages" in source.name:
            source = read_source(source.name)
            user = True
        line, end_line, column, end_column = call.bytecode.position(offset)
        index = self.log.intern(self.log.notes.sources, source)
        return Frame(index, call.bytecode.code.co_qualname, user, line + shift, end_line + shift, column, end_column)


def _outermost_run(function: Function, caller: Location | None) -> Location | None:
    """Return the location in the outermost running call of the same function, if this call is nested in one.

    Every `forward` counts as the same function, since modules of many classes can be nested in any order. A library's
    function is not looked for beyond the user's code, so that the user's innermost line is never omitted.
    """
    code = function.bytecode.code
    if function.origin.internal or compat.is_custom_forward(code):
        return None
    outermost = None
    while caller is not None and (function.origin.user or not caller.call.origin.user):
        other = caller.call.bytecode.code
        if other is code or (other.co_name == code.co_name == "forward" and not caller.call.origin.internal):
            outermost = caller
        caller = caller.call.caller
    return outermost


def _user_instruction(location: Location | None) -> tuple[Bytecode, int] | None:
    """Return the innermost instruction of the user's own code that led to a location."""
    while location is not None and not location.call.origin.user:
        location = location.call.caller
    return None if location is None else (location.call.bytecode, location.offset)


def live_frames(location: Location, frame: FrameType) -> Iterator[tuple[Location, FrameType]]:
    """Pair the stack that was just located with its frames, innermost first. The starter of a thread has moved on."""
    frames = _frames_from(frame, location.call.stacks)
    for outer in reversed(location.chain):
        if outer.call.bytecode is _OMITTED.bytecode:
            yield from _outer_frames(location, frames)
            return
        current = next(frames, None)
        if current is None:
            return
        yield outer, current


def _frames_from(frame: FrameType | None, stacks: Stacks) -> Iterator[FrameType]:
    """Yield a frame and those above it, with those of a backward that waits for this thread."""
    while frame is not None:
        if frame.f_code.co_filename not in WIRE_FILES:
            yield frame
        frame = frame.f_back or stacks.frame_above_thread(frame)


def _outer_frames(location: Location, remaining: Iterator[FrameType]) -> Iterator[tuple[Location, FrameType]]:
    """Pair the locations above all omitted calls with their frames, which can only be counted from the outside."""
    stacks = location.call.stacks
    if stacks.this_thread.started_at:
        return iter(())
    frames = list(takewhile(lambda frame: frame.f_code is not stacks.stop, remaining))
    above = [outer for outer in location.chain if not outer.call.is_shortened]
    return zip(reversed(above), frames[-len(above) :], strict=True)


def stand_in_for(location: Location, frame: FrameType) -> Callable[[Any, Any, Any], Any]:
    """Return a caller that `warnings` cannot tell from the one that the mode displaced: same file, line and registry.

    It holds that caller's globals, so the location keeps it only if they are a module's. Others may be meant to die.
    """
    if frame.f_code.co_name == "handle_torch_function" and frame.f_back and frame.f_back.f_back:
        # The function that deferred to the mode is about to be called again, so the stand-in is for its caller.
        frame = frame.f_back.f_back
    while frame.f_code.co_filename in WIRE_FILES and frame.f_back:
        frame = frame.f_back
    if location.stand_in is None:
        file = frame.f_code.co_filename
        line = frame.f_lineno or 1
        location.stand_in = _FORWARD.replace(co_filename=file, co_firstlineno=line, co_name=STAND_IN)
    stand_in = FunctionType(location.stand_in, frame.f_globals)
    module = sys.modules.get(frame.f_globals.get("__name__", ""))
    if module is not None and vars(module) is frame.f_globals:
        location.forward = stand_in
    return stand_in
