"""Follows the program's loops from the locations at which it calls torch, and reads the variables that count them.

A frame that is still the same call, and now stands earlier than it did, has gone round. So has one that stands at the
same instruction with a new call beneath it. Where the locations cannot tell, the loop's own variable does. Which of these
loops is the training loop is decided later, from the trace.
"""

import inspect
import linecache
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from types import FrameType
from typing import Any

import numpy as np
from msgspec import structs

from workbench.capture import compat
from workbench.capture.log import Log, row_packer
from workbench.capture.program.bytecode import LoopCounter, LoopSpan
from workbench.capture.program.names import local_values
from workbench.capture.program.stacks import Call, Location, Stacks
from workbench.trace.records import Loop, Site

_LOOPS_IN_C = re.compile(r"(?:\w+\.)?(?:sum|max|min|prod|reduce|sorted|list|tuple|dict|any|all|print|next)\(|.*\bmap\(")
_WHOLE_NUMBERS = {int, np.int64, np.int32}
_RISES_TO_BE_TRUSTED = 3
"""The variable of `for size in (32, 32, 64)` counts nothing."""
_iteration_row = row_packer("turns")
_counter_row = row_packer("counters")

Transition = Callable[[Location, FrameType], None]
"""Something to do for one loop when the program goes from one location to another."""


@dataclass(slots=True, eq=False)
class LiveLoop:
    """A loop of the program, as reached by one chain of calls."""

    id: int
    call: Call
    span: LoopSpan
    in_module: bool
    outer: "list[LiveLoop]"
    """The loops around it, outermost first."""
    counters: list[LoopCounter]
    """The variables that may count it. The first that holds a whole number is the only one left from then on."""
    value: int | None = None
    read_at: int = 0
    """With `value`, what that variable last stood at, and at which instruction."""
    rises: int = 0
    """How many times in a row that variable has gone up."""
    trains: bool = False
    """Whether a backward has run within it."""
    locations: int = 0
    """How many locations in the loop have called torch."""
    total_iterations: int = 0
    iteration: int = 0
    """The number of the iteration within the current run of the loop."""
    fetched_at: int = 0
    """The time at which the loop began to fetch its next item."""
    fetched_by: Location | None = None
    """The first call to torch on the way to that item."""
    fetched_first: bool = False


class Loops:
    def __init__(self, log: Log, stacks: Stacks) -> None:
        self._log = log
        self._stacks = stacks
        self.on_turn: Callable[[LiveLoop, Location, FrameType, int], None] | None = None
        self._loops: dict[tuple[Call, LoopSpan], LiveLoop] = {}
        self._around: dict[Location, list[LiveLoop]] = {}
        self.last: Location | None = None
        self.begins_at = 0
        """The time to log for the start of an iteration, if not the present."""

    def visit(self, frame: FrameType) -> Location:
        """Locate a call to torch, and log the iterations that have begun since the last one."""
        stacks = self._stacks
        call: Any = frame.f_trace
        if type(call) is Call and call.valid_for is stacks:  # the commonest case of `locate`, without the call
            location = call.locations.get(frame.f_lasti) or call.location(frame.f_lasti)
            known_depth = call.depth + 1
        else:
            location = stacks.locate(frame)
            known_depth = stacks.known_depth
        last = self.last
        self.last = location
        try:
            transitions = last.transitions[location][known_depth]  # type: ignore[union-attr]
        except (KeyError, AttributeError):
            transitions = self._remember_transitions(last, location, known_depth)
        if transitions:
            for transition in transitions:
                transition(location, frame)
        return location

    def site(self, location: Location) -> int:
        """Return the trace's site for a location, which is added on first use."""
        if location.site < 0:
            loops = self.around(location)
            for loop in loops:
                loop.locations += 1
            site = Site(self._stacks.frames(location), tuple(loop.id for loop in loops))
            location.site = self._log.intern(self._log.notes.sites, site)
        return location.site

    def around(self, location: Location) -> list[LiveLoop]:
        """Return the loops that a location is in, outermost first.

        Torch's own are of no interest. Those beneath omitted calls are left out too, since many frames share them. So are
        those of an event loop, which only lets tasks take turns.
        """
        unknown = []
        outer: Location | None = location
        while outer is not None and outer not in self._around:
            unknown.append(outer)
            outer = outer.call.caller
        loops = self._around[outer] if outer else []
        for outer in reversed(unknown):
            call = outer.call
            if _is_coroutine(call):
                loops = [loop for loop in loops if loop.call.origin.user or _is_coroutine(loop.call)]
            if not call.origin.internal and not call.is_shortened:
                for span in call.bytecode.loops_around(outer.offset):
                    loops = [*loops, self._loop(call, span, loops)]
            self._around[outer] = loops
        return loops

    def note_training(self, location: Location) -> None:
        for loop in self.around(location):
            loop.trains = True

    def counters_at_last_visit(self) -> dict[int, int]:
        """Return the values of the variables that count the running loops, by the loops' numbers."""
        loops = self.around(self.last) if self.last else []
        return {loop.id: loop.value for loop in loops if loop.value is not None}

    def restart(self) -> None:
        self.last = None
        self._loops.clear()
        self._around.clear()

    def _loop(self, call: Call, span: LoopSpan, outer: list[LiveLoop]) -> LiveLoop:
        if (call, span) not in self._loops:
            in_module = bool(call.caller and call.caller.caller_of(*compat.MODULE_CALL))
            counters = call.bytecode.counters(span) if call.origin.user and not in_module else []
            records = self._log.notes.loops
            self._loops[call, span] = LiveLoop(len(records), call, span, in_module, outer, counters)
            records.append(Loop(self._stacks.frame(call, span.start), call.depth, "", in_module))
        return self._loops[call, span]

    def _read_counter(self, loop: LiveLoop, frame: FrameType) -> int | None:
        """Return the value of the variable that counts a loop, if any of its candidates holds a whole number."""
        own = loop.call.frame_from(frame)
        variables = local_values(own) if own else {}
        for counter in loop.counters:
            value: Any = variables.get(counter.name)
            if value is None and own and counter.name in own.f_code.co_names:
                value = own.f_globals.get(counter.name)
            if type(value) in _WHOLE_NUMBERS and abs(value) < 1 << 62:
                if loop.value is None:
                    self._choose_counter(loop, counter)
                return int(value)
        if not loop.total_iterations:
            loop.counters = []
        return None

    def _choose_counter(self, loop: LiveLoop, counter: LoopCounter) -> None:
        loop.counters = [counter]
        records = self._log.notes.loops
        if counter.name != "_":  # that shows when the loop goes round, but names nothing
            records[loop.id] = structs.replace(records[loop.id], counter=counter.name)

    def _remember_transitions(
        self, last: Location | None, location: Location, known_depth: int
    ) -> tuple[Transition, ...]:
        self.site(location)
        transitions = self._transitions(last, location, known_depth)
        if last:
            last.transitions.setdefault(location, {})[known_depth] = transitions
        return transitions

    def _transitions(self, last: Location | None, location: Location, known_depth: int) -> tuple[Transition, ...]:
        """Return what it means for the loops that the program has gone from one location to another."""
        transitions: list[Transition] = []
        loops = self.around(location)
        running: list[LiveLoop] = []
        if last and known_depth:
            depth = _deepest_shared_call(last, location, known_depth)
            if last.chain[depth].call is location.chain[depth].call:
                running = [loop for loop in loops if loop in self.around(last) and loop.call.depth <= depth]
            if running and running[-1].call.depth == depth:
                transition = self._within_loop(running[-1], last, location, known_depth)
                if transition:
                    transitions.append(transition)
        for loop in loops:
            if loop not in running:
                transitions.append(self._at_top_of_loop(loop, location.chain[loop.call.depth], is_first=True))
        return tuple(transitions)

    def _within_loop(self, loop: LiveLoop, last: Location, location: Location, known_depth: int) -> Transition | None:
        """Return what to do for the innermost loop that is still running, or None if its iteration goes on."""
        depth = loop.call.depth
        before = last.chain[depth]
        after = location.chain[depth]
        if _fetches(loop, before):
            return None if before is after else partial(self._begin_after_fetch, loop)
        order = after.call.bytecode.order
        if order(after.offset) < order(before.offset):
            return self._at_top_of_loop(loop, after, is_first=False)
        has_counter = any(each.value is not None for each in (loop, *loop.outer))
        if_moved = partial(self._begin_if_counter_moved, loop) if has_counter else None
        if before is not after:
            return if_moved if after.call.bytecode.may_skip(before.offset, after.offset) else None
        if _repeats_in_c(after):
            return if_moved
        beneath = depth + 1
        if len(last.chain) > beneath and len(location.chain) > beneath:
            is_shortened = last.chain[beneath].call.is_shortened or location.chain[beneath].call.is_shortened
            is_same_call = is_shortened and known_depth > beneath
            if is_same_call:
                return None
            return (
                partial(self._begin_unless_counter_stands, loop) if loop.counters else partial(self._begin, loop, False)
            )
        if last is location:
            return partial(self._begin_if_alone, loop) if loop.value is None else if_moved
        return if_moved

    def _at_top_of_loop(self, loop: LiveLoop, location: Location, is_first: bool) -> Transition:
        action = self._note_fetch if _fetches(loop, location) else self._begin
        return partial(action, loop, is_first)

    def _begin(self, loop: LiveLoop, is_first: bool, location: Location, frame: FrameType, time: int = 0) -> None:
        """Log the start of an iteration."""
        time = time or self.begins_at or self._log.now()
        if loop.trains and loop.outer:
            is_first |= self._begin_outer_loops_that_moved(loop, location, frame, time)
        self._log.rows["turns"].frombytes(_iteration_row(time, loop.id, loop.total_iterations, is_first))
        if loop.counters:
            self._log_counter(loop, self._read_counter(loop, frame), location, time)
        loop.total_iterations += 1
        loop.iteration = 0 if is_first else loop.iteration + 1
        if self.on_turn:
            self.on_turn(loop, location, frame, time)

    def _log_counter(self, loop: LiveLoop, value: int | None, location: Location, time: int) -> None:
        if value is not None and loop.value is not None:
            loop.rises = loop.rises + 1 if value > loop.value else 0
        loop.value = value
        loop.read_at = location.chain[loop.call.depth].offset
        if loop.value is not None and self._log.notes.loops[loop.id].counter:
            self._log.rows["counters"].frombytes(_counter_row(time, loop.id, loop.value))

    def _begin_outer_loops_that_moved(self, loop: LiveLoop, location: Location, frame: FrameType, time: int) -> bool:
        """Return whether a loop has begun anew, because one around it has gone round without any call to torch."""
        for position, outer in enumerate(loop.outer):
            if self._has_gone_round(outer, location, frame, time):
                self._begin(outer, False, location, frame, time)
                for between in loop.outer[position + 1 :]:
                    self._begin(between, True, location, frame, time)
                return True
        return False

    def _has_gone_round(self, loop: LiveLoop, location: Location, frame: FrameType, time: int) -> bool:
        """Return whether a loop's variable has changed, and not by a line between its last reading and this place."""
        value = None if loop.value is None else self._read_counter(loop, frame)
        if value is None or value == loop.value:
            return False
        here = location.chain[loop.call.depth].offset
        if not any(loop.read_at < store < here for store in loop.counters[0].stores):
            return True
        self._log_counter(loop, value, location, time)
        return False

    def _begin_if_counter_moved(self, loop: LiveLoop, location: Location, frame: FrameType) -> None:
        if loop.value is None and not loop.trains:
            return
        time = self.begins_at or self._log.now()
        has_begun_anew = loop.trains and self._begin_outer_loops_that_moved(loop, location, frame, time)
        if has_begun_anew or self._has_gone_round(loop, location, frame, time):
            self._begin(loop, has_begun_anew, location, frame, time)

    def _begin_unless_counter_stands(self, loop: LiveLoop, location: Location, frame: FrameType) -> None:
        """Handle an instruction that calls torch again from a new frame, as `pickle.loads` does within one iteration."""
        if loop.rises >= _RISES_TO_BE_TRUSTED:
            self._begin_if_counter_moved(loop, location, frame)
        else:
            self._begin(loop, False, location, frame)

    def _note_fetch(self, loop: LiveLoop, is_first: bool, location: Location, frame: FrameType) -> None:
        """Note when a fetch began. It begins an iteration only if there is an item, which shows when the body is reached."""
        loop.fetched_at = self.begins_at or self._log.now()
        loop.fetched_by = location
        loop.fetched_first = is_first

    def _begin_after_fetch(self, loop: LiveLoop, location: Location, frame: FrameType) -> None:
        self._begin(loop, loop.fetched_first, location, frame, loop.fetched_at)

    def _begin_if_alone(self, loop: LiveLoop, location: Location, frame: FrameType) -> None:
        """Begin an iteration if the loop does nothing else. Otherwise one instruction has just called torch twice."""
        if loop.locations == 1:
            self._begin(loop, False, location, frame)


def _deepest_shared_call(last: Location, location: Location, known_depth: int) -> int:
    """Return the depth of the deepest frame that is the same call in both stacks."""
    old = last.chain
    new = location.chain
    deepest = min(known_depth, len(old)) - 1
    depth = 0
    while depth < deepest and old[depth] is new[depth] and old[depth + 1].call is new[depth + 1].call:
        depth += 1
    return depth


def _is_coroutine(call: Call) -> bool:
    return bool(call.bytecode.code.co_flags & inspect.CO_COROUTINE)


def _fetches(loop: LiveLoop, location: Location) -> bool:
    """Return whether the location is the one at which a `for` loop fetches its next item."""
    return loop.span.is_for and location.offset == loop.span.start


def _repeats_in_c(location: Location) -> bool:
    """Return whether the instruction runs a loop of its own, as `sum(losses)` and `a, b = map(f, pair)` do."""
    bytecode = location.call.bytecode
    if bytecode.opname(location.offset) in ("UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND", "CONTAINS_OP"):
        return True
    position = bytecode.position(location.offset)
    line = _text(location.call, position.line).encode()  # columns count bytes
    expression = line[position.column :].decode(errors="ignore")
    return bool(_LOOPS_IN_C.match(expression))


@lru_cache(maxsize=16)
def _lines_of(text: str) -> list[str]:
    return text.split("\n")


def _text(call: Call, line: int) -> str:
    origin = call.origin
    if not origin.user:
        return linecache.getline(origin.source.name, line)
    lines = _lines_of(origin.source.text)
    index = line + origin.line_offset - 1
    return lines[index] if index < len(lines) else ""
