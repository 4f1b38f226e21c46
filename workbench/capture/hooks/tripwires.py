"""Wakes a resting recorder before torch is called from a place in the code that has not called it before.

Even an empty function mode makes a loop of small operations half as slow again, so at rest the mode is off. Instead, `wires`
tell from which instruction a function of torch is looked up. The first lookup from an instruction puts the mode on again, in
time to see the call.

Some known places matter in every iteration, and they are marked while the recorder watches. Those that write, or that use
memory which NumPy shares or a tensor from an earlier iteration, are *followed*: that one call is made under the mode. At those
that begin an iteration of a training loop, the recorder looks where the program stands.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from sys import _getframe
from types import FrameType
from typing import Any

from torch import is_grad_enabled

from workbench.capture import compat
from workbench.capture.hooks.patch import Function
from workbench.capture.hooks.wires import Wires
from workbench.capture.parts import Part, Parts
from workbench.capture.program.stacks import Location
from workbench.capture.sentinel.rounds import Rounds


@dataclass(slots=True)
class _Place:
    """An expression of the source that begins with a lookup which has a wire."""

    is_followed: bool = False
    begins_turn: bool = False


_OUT_OF_SIGHT = _Place()
"""Stands for the places whose calls the mode would not see anyway, such as those in our own code."""


class Tripwires(Part):
    def __init__(self, parts: Parts, rounds: Rounds) -> None:
        super().__init__(parts)
        self._rounds = rounds
        self.wires = Wires(self._on_lookup)
        self.mode: Any = None
        self.code_without_mode: set[int] = set()
        """The `id` of the code of our functions under which the mode is off on purpose, and must not be put on."""
        self._known: dict[int, _Place] = {}
        self._places: dict[Hashable, _Place] = {}
        self._code_references: list[object] = []
        self._unwired_turn: int | None = None
        """The next sequence number as an iteration began with a call that has no wire. The next wire stands in for that."""
        rounds.prepare_rest = self._prepare_rest

    def _prepare_rest(self) -> bool:
        """Take the mode off, and return True. But new wires have yet to learn the places."""
        were_laid = self.wires.are_laid
        self.wires.lay()
        if were_laid:
            compat.remove_mode_soon(self.mode)
        else:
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
        """Make a call under the mode. If the recorder wakes during it, the mode stays on."""
        was_resting = self._schedule.is_resting and self._log.on_recorded_thread()
        inserted = compat.insert_mode(self.mode)
        try:
            return function(*args, **kwargs)
        finally:
            has_woken = was_resting and not self._schedule.is_resting
            if inserted and (not has_woken or self._is_mode_off_on_purpose()):
                compat.remove_mode(self.mode)

    def follow(self, location: Location) -> None:
        """Have a location's call made under the mode at rest too, through the innermost call around it that has a wire."""
        if self.wires.are_laid and not self._schedule.is_resting and self._log.on_recorded_thread():
            if place := self._first_place(location.chain[::-1]):
                place.is_followed = True
            else:
                self._schedule.keep_watching()

    def note_turn(self, location: Location, depth: int) -> None:
        """Have the recorder look, also at rest, at the location at which a loop of this depth has gone round."""
        if self.wires.are_laid and not self._schedule.is_resting:
            if place := self._first_place(location.chain[depth:]):
                place.begins_turn = True
            else:
                self._unwired_turn = compat.next_sequence_nr()

    def _first_place(self, locations: tuple[Location, ...]) -> _Place | None:
        starts = (location.call.bytecode.start_of(location.offset) for location in locations)
        return next(filter(None, map(self._places.get, starts)), None)

    def _on_lookup(self) -> Function | None:
        try:
            frame = _getframe(2)
        except ValueError:  # a thread of the engine, with no Python above it
            return None
        # Instructions lie within their code object, and at even addresses. So this sum tells them apart, in both grad modes.
        key = id(frame.f_code) + frame.f_lasti + is_grad_enabled()
        place = self._known.get(key)
        if place is not None and not place.is_followed and not place.begins_turn and self._unwired_turn is None:
            return None
        if not self._guard.active or not self._log.on_recorded_thread():
            return None
        try:
            return self._on_notable_lookup(place or self._learn(frame, key), frame, key)
        except Exception:
            self._guard.stop_after_own_error()
            return None

    def _on_notable_lookup(self, place: _Place, frame: FrameType, key: int) -> Function | None:
        if self._unwired_turn is not None and place is not _OUT_OF_SIGHT:
            place.begins_turn = True
            if (
                compat.next_sequence_nr() > self._unwired_turn
            ):  # at rest, those nodes would seem to be of the turn before
                self._schedule.keep_watching()
            self._unwired_turn = None
        if self._schedule.is_resting and place.begins_turn:
            self._guard.run(self._position.locate, frame)
            if self._rounds.is_too_long() and not self._is_mode_off_on_purpose():
                self.wake(key)
        return self.call_with_mode if self._schedule.is_resting and place.is_followed else None

    def _learn(self, frame: FrameType, key: int) -> _Place:
        """Wake for a new place. It is known from then on if it can make no node, or if this round will be remembered."""
        place = _OUT_OF_SIGHT
        if not compat.torch_function_is_off() and not self._is_mode_off_on_purpose():
            bytecode = self._position.stacks.function(frame).bytecode
            place = self._places.setdefault(bytecode.start_of(frame.f_lasti), _Place())
            self.wake(key)
        if place is _OUT_OF_SIGHT or self._schedule.has_watched_round or not is_grad_enabled():
            self._known[key] = place
            self._code_references.append(weakref.ref(frame.f_code, partial(self._known.pop, key)))
        return place

    def _is_mode_off_on_purpose(self) -> bool:
        frame: FrameType | None = _getframe(1)
        while frame is not None and id(frame.f_code) not in self.code_without_mode:
            frame = frame.f_back
        return frame is not None
