"""Wakes a resting recorder before torch is called from a place in the code that has not called it before.

Even an empty function mode makes a loop of small operations half as slow again, so at rest the mode is off. Instead, `wires`
tell from which instruction a function of torch is looked up. The first lookup from an instruction puts the mode on again, in
time to see the call.

Some known places matter in every iteration, and they are marked while the recorder watches. Those that write, or that use
memory which NumPy shares or a tensor from an earlier iteration, are *followed*: that one call is made under the mode. At those
that begin an iteration of a training loop, the recorder looks where the program stands.
"""

import weakref
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from sys import _getframe
from threading import get_ident
from types import FrameType
from typing import Any

from torch import Tensor, is_grad_enabled

from workbench.capture import compat
from workbench.capture.compat import next_sequence_nr
from workbench.capture.hooks.patch import Function
from workbench.capture.hooks.wires import Wires
from workbench.capture.parts import Parts, RecorderPart
from workbench.capture.program.loops import LiveLoop
from workbench.capture.program.stacks import Location
from workbench.capture.sentinel.rounds import Rounds
from workbench.trace.tables import nodes_before


class Need(Enum):
    """Why a call is followed."""

    EVERYTHING = auto()
    SHARED_OPERANDS = auto()
    STATE = auto()
    DETACHED_STATE = auto()


@dataclass(slots=True)
class _WiredPlace:
    """A lookup in the source that passes a wire."""

    is_users: bool = False
    is_followed: bool = False
    begins_turn: bool = False
    copying_call: Function | None = None
    """Is set if it is followed only for the sake of operands that NumPy shares. The call is then made through this."""
    reads_state: bool = False
    detaches: bool = False
    usual_detaches: int = 0
    """Is set if it is followed only for a hidden state, which so many calls have detached before each use."""
    recent_detaches: int = 0
    counted_at: tuple[int, int] = (0, 0)
    """The numbers of the backwards and of the detaches when `recent_detaches` was last worked out."""

    @property
    def needs_no_telling(self) -> bool:
        return not (self.is_users or self.is_followed or self.begins_turn or self.detaches)


_NOT_COUNTED = 1 << 62
_OUT_OF_SIGHT = _WiredPlace()
"""Stands for the places whose calls the mode would not see anyway, such as those in our own code."""


class Tripwires(RecorderPart):
    def __init__(self, parts: Parts, rounds: Rounds) -> None:
        super().__init__(parts)
        self._rounds = rounds
        self.wires = Wires(self._on_lookup)
        self.mode: Any = None
        self.code_without_mode: set[int] = set()
        """The `id` of the code of our functions under which the mode is off on purpose, and must not be put on."""
        self._known: dict[int, _WiredPlace] = {}
        self._places: dict[Hashable, dict[int, _WiredPlace]] = defaultdict(dict)
        """By where their expressions begin in the source, and by the offsets of their lookups."""
        self._detaches = 0
        self._code_references: list[object] = []
        self._unwired_turn: int | None = None
        """The next sequence number as an iteration began with a call that has no wire. The next wire stands in for that."""
        rounds.prepare_rest = self._prepare_rest

    def _prepare_rest(self) -> bool:
        """Lay the wires, and return whether they were there already. New ones have yet to learn the places."""
        were_laid = self.wires.are_laid
        self.wires.lay()
        if not were_laid:
            self._schedule.keep_watching()
        return were_laid

    def is_recording_thread(self) -> bool:
        """Return whether what this thread does is being recorded, be it under the mode or at rest."""
        return (self._schedule.is_resting and self._log.on_recorded_thread()) or self.mode in compat.modes()

    def wake(self, cause: Hashable) -> None:
        """Put the mode on for something new. Do not call this from within the mode."""
        was_resting = self._schedule.is_resting
        self._guard.run(self._schedule.note_new, cause)
        if was_resting and not self._schedule.is_resting:
            compat.insert_mode(self.mode)

    def call_with_mode(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Make a call under the mode. If the recorder wakes during it the mode stays on, and if a rest begins it goes."""
        schedule = self._schedule
        was_resting = schedule.is_resting
        inserted = compat.insert_mode(self.mode)
        try:
            return function(*args, **kwargs)
        finally:
            has_changed = schedule.is_resting != was_resting and self._log.on_recorded_thread()
            stays_on = has_changed and was_resting and not self._is_mode_off_on_purpose()
            if inserted and not stays_on:
                compat.remove_mode(self.mode)
            if has_changed and schedule.is_resting:  # whoever has taken it off for this call is about to put it back
                compat.remove_mode_soon(self.mode)

    def _call_copying_operands(self, stand_in: Function, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Do the one thing that the mode would do for this call, in a fraction of the time."""
        first_node = next_sequence_nr()
        result = stand_in(function, args, kwargs)
        nodes_made = next_sequence_nr() - first_node
        if nodes_made:
            self._guard.run(self._copy_operands, args, nodes_made)
        return result

    def _copy_operands(self, args: tuple[Any, ...], nodes_made: int) -> None:
        silent = self._graphs.silent
        shared = [arg for arg in args if type(arg) is Tensor and silent.is_exposed(arg)]
        if shared and not silent.copy_operands(shared, nodes_made):
            silent.index(self._position.locate(_getframe(2)).site)

    def follow(self, location: Location, need: Need = Need.EVERYTHING) -> None:
        """Have a location's call made under the mode at rest too, through the innermost call around it that has a wire."""
        if not self.wires.are_laid or self._schedule.is_resting or not self._log.on_recorded_thread():
            return
        place = self._first_place(location.chain[::-1])
        if place is None:
            self._schedule.keep_watching()
            return
        if not place.is_followed:
            place.is_followed = True
            self.wires.plain.clear()
            if need is Need.SHARED_OPERANDS and location.forward:
                place.copying_call = partial(self._call_copying_operands, location.forward)
            place.usual_detaches = _NOT_COUNTED if need is Need.DETACHED_STATE else 0
        elif need is Need.DETACHED_STATE:
            place.usual_detaches = min(place.usual_detaches, place.recent_detaches or place.usual_detaches)
        if need is not Need.SHARED_OPERANDS or place is not self._first_place((location,)):
            place.copying_call = None
        place.reads_state |= need in (Need.STATE, Need.DETACHED_STATE)
        if need is not Need.DETACHED_STATE:
            place.usual_detaches = 0

    def note_detach(self, location: Location) -> None:
        """Have the calls counted that a location makes to detach a tensor. One too few may have left a state its graph."""
        place = self._first_place((location,))
        if place and not place.detaches:
            place.detaches = True
            self.wires.plain.clear()

    def note_turn(self, loop: LiveLoop, location: Location, time: int) -> None:
        """Have the recorder look, also at rest, where a loop goes round. A generator may begin the forward pass earlier."""
        if not self.wires.are_laid:
            return
        first_node = nodes_before(time) - self._log.adopted_nodes
        self._mark_beginning(location.chain[loop.call.depth :], first_node)
        if loop.fetched_by and time == loop.fetched_at and first_node < next_sequence_nr():
            self._mark_beginning(loop.fetched_by.chain[loop.call.depth + 1 :], first_node)

    def _mark_beginning(self, calls: tuple[Location, ...], first_node: int) -> None:
        place = self._first_place(calls)
        if place is None:
            self._unwired_turn = first_node
            self.wires.plain.clear()
        elif not place.begins_turn:
            place.begins_turn = True
            self.wires.plain.clear()

    def _first_place(self, locations: tuple[Location, ...]) -> _WiredPlace | None:
        """Return the place of the first of these calls whose function was looked up through a wire."""
        for location in locations:
            lookups = self._places.get(location.call.bytecode.start_of(location.offset), {})
            if earlier := [offset for offset in lookups if offset <= location.offset]:  # `x.a().b()` has two lookups
                return lookups[max(earlier)]
        return None

    def _on_lookup(self, key: int) -> Function | None:
        """Handle a lookup that is not a plain one. Return the function through which to make its call, if it needs one."""
        if not self._guard.active or get_ident() != self._log.thread:
            return None
        try:
            place = self._known.get(key) or self._meet(_getframe(2), key)
            self._detaches += place.detaches
            if place.is_users and key & 1:  # gradients are on
                self._rounds.path.append(key)
            is_detached = place.usual_detaches and self._count_detaches(place) >= place.usual_detaches
            if place.needs_no_telling or self._unwired_turn is not None:
                self._learn(place, key)
            if place.begins_turn and self._schedule.is_resting:
                self._look(_getframe(2), key)
            if (
                not place.is_followed
                or is_detached
                or not self._schedule.is_resting
                or (compat.modes_are_on() and self.mode in compat.modes())
            ):
                return None
            if place.copying_call and self._graphs.silent.bytes_to_trace <= 0:
                return place.copying_call
            if place.reads_state:
                self._guard.run(self._graphs.live_tensors.catch_up, True)
            return self.call_with_mode
        except Exception:
            self._guard.stop_after_own_error()
            return None

    def _count_detaches(self, place: _WiredPlace) -> int:
        """Return how many detaches came between the place's first lookups in this round and in the one before."""
        backwards, detaches = place.counted_at
        if backwards != self._log.notes.backward_count:
            place.recent_detaches = self._detaches - detaches
            place.counted_at = (self._log.notes.backward_count, self._detaches)
        return place.recent_detaches

    def _look(self, frame: FrameType, key: int) -> None:
        """Look where the program stands. A round that goes on without its backward is something new."""
        with self._guard.lock:
            self._position.locate(frame)
        if self._rounds.is_too_long() and not self._is_mode_off_on_purpose():
            self.wake(key)

    def _learn(self, place: _WiredPlace, key: int) -> None:
        if self._unwired_turn is not None and place is not _OUT_OF_SIGHT:
            place.begins_turn = True
            if next_sequence_nr() > self._unwired_turn:  # at rest, those nodes would seem to be of the turn before
                self._schedule.keep_watching()
            self._unwired_turn = None
        if key in self._known and place.needs_no_telling:
            self.wires.plain[key] = None

    def _meet(self, frame: FrameType, key: int) -> _WiredPlace:
        """Wake for a new place. It is known from then on if it can make no node, or if this round will be remembered."""
        place = _OUT_OF_SIGHT
        if not compat.torch_function_is_off() and not self._is_mode_off_on_purpose():
            function = self._position.stacks.function(frame)
            bytecode = function.bytecode
            place = self._places[bytecode.start_of(frame.f_lasti)].setdefault(
                bytecode.instruction(frame.f_lasti), _WiredPlace(function.origin.user)
            )
            self.wake(key)
        if place is _OUT_OF_SIGHT or self._schedule.has_watched_round or not is_grad_enabled():
            self._known[key] = place
            for keys in (self._known, self.wires.plain):
                self._code_references.append(weakref.ref(frame.f_code, partial(keys.pop, key)))
        return place

    def _is_mode_off_on_purpose(self) -> bool:
        frame: FrameType | None = _getframe(1)
        while frame is not None and id(frame.f_code) not in self.code_without_mode:
            frame = frame.f_back
        return frame is not None
