"""Logs the live graphs while they pile up, since those that a function's variable holds are gone by the end.

The graphs that outlive a backward are tagged with a token of that backward, so the living tokens count the iterations that are
kept. A snapshot is taken whenever those have doubled, and once more when the program lets go of what a snapshot has shown. A
loop without a backward has no such count, so every loop also gets a snapshot in its 10th iteration, its 100th, and so on.
"""

import weakref
from functools import partial
from types import FrameType

from torch import Tensor

from workbench.capture.live.other_threads import nodes_of
from workbench.capture.live.tensors import Bookmark
from workbench.capture.probe import Glance, Probe, RunningBackward
from workbench.capture.program.loops import LiveLoop
from workbench.capture.program.stacks import Location
from workbench.options import Options
from workbench.trace.records import LEAKING_ITERATIONS
from workbench.trace.tables import nodes_before

_MAX_SNAPSHOT_NODES = 20_000
"""A loop that has made more since the last backward is likely a part of one huge forward pass."""
_ROUND_NUMBERS = {LEAKING_ITERATIONS * 10**power - 1 for power in range(9)}
_KEY = "autograd-workbench backward"


class _Token:
    pass


class LeakProbe(Probe):
    def begin(self, options: Options) -> None:
        self._tagged = Bookmark()
        self._graphs.live_tensors.tensors_since(self._tagged, exactly=False)  # those of earlier cells are not counted
        self._kept: dict[int, weakref.ref[_Token]] = {}
        """The living tokens by the number of their backward, oldest first."""
        self._snapshot_at = LEAKING_ITERATIONS
        self._witness: weakref.ref[_Token] | None = None
        """One of the older tokens that were alive at the last snapshot for growth."""
        self._survivors = 0
        self._is_steady = False
        """Whether the last backward left no more tensors alive than the one before it."""
        self._looked_at: set[tuple[int, int]] = set()
        self._last_backward = self._log.now()

    def before_backward(self, run: RunningBackward) -> None:
        if not run.outer:
            self._log.rows["kept"].extend((run.graph.time, len(self._kept)))

    def after_backward(self, run: RunningBackward, returned: list[Tensor]) -> None:
        self._last_backward = run.graph.time
        survivors = len(self._graphs.live_tensors.survivors)
        self._is_steady = survivors <= self._survivors
        self._survivors = survivors
        token = _Token()
        number = self._log.notes.backward_count
        self._kept[number] = weakref.ref(token, partial(self._kept.pop, number))
        for node in nodes_of(self._graphs.live_tensors.tensors_since(self._tagged, exactly=False)):
            node.metadata[_KEY] = token

    def before_glance(self, glance: Glance) -> bool:
        """A glance does not count what it leaves alive. That is done every few rounds, and if it has grown, glances end."""
        self._last_backward = glance.time
        return self._is_steady and len(self._graphs.live_tensors.survivors) <= self._survivors

    def on_turn(self, loop: LiveLoop, location: Location, frame: FrameType, time: int) -> None:
        if loop.trains and len(self._kept) >= self._snapshot_at:
            tokens = list(self._kept.values())
            self._witness = tokens[len(tokens) // 4]
            self._snapshot_at = 2 * len(tokens)
        elif loop.trains and self._witness is not None and self._witness() is None:
            self._witness = None
        elif loop.iteration not in _ROUND_NUMBERS or not self._is_worth_a_look(loop, time):
            return
        self._graphs.snapshot(self._position.scopes(location, frame))

    def _is_worth_a_look(self, loop: LiveLoop, time: int) -> bool:
        is_counted = loop.trains and self._schedule.is_resting  # and a search for all live tensors is dear at rest
        if is_counted or (loop.id, loop.iteration) in self._looked_at:
            return False
        self._looked_at.add((loop.id, loop.iteration))
        is_small = nodes_before(time) - nodes_before(self._last_backward) < _MAX_SNAPSHOT_NODES
        has_graphs = next(self._graphs.live_tensors.tensors(), None) is not None
        return is_small and has_graphs and self._graphs.has_room_for_snapshot()
