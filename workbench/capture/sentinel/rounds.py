"""Makes up for what the recorder does not see at rest: which line made each node, and which tensors are alive.

A round that was watched whole is remembered under its graph's signature. A round at rest that has the same signature has
called torch from the same lines of the user's, and has made the same operations in the same order on the same parameters.
So its nodes are given the sites of the remembered round. Any other graph wakes the recorder, and gets sites only as far as it
agrees with remembered ones. A card says so when it shows a line that was found in this way.
"""

from array import array
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import numpy as np
from torch import Tensor

from workbench.capture.live.backward_graph import BackwardGraph
from workbench.capture.live.young_tensors import YoungTensors
from workbench.capture.parts import Parts, RecorderPart
from workbench.capture.periodic import PeriodicTasks
from workbench.trace.tables import DTYPES, NONE, Rows, node_id

_MAX_REMEMBERED_NODES = 1 << 20
_LONGEST_PATH = 1 << 18
_SECONDS_OF_A_DEAR_SEARCH = 0.002
_ROUNDS_BETWEEN_TASKS = 16
_EVER_NEW = 32
"""After so many new graphs in a row, the next are compared only now and then."""
_ROUNDS_BETWEEN_COMPARISONS = 16
_NODES_FOR_A_ROUND = 256
"""What remembering a round costs besides its nodes."""


class _Round(NamedTuple):
    sites: "array[int]"
    operations: "array[int]"
    module_calls: Rows
    """Their times count from the round's first node."""
    path: "array[int]"


class Rounds(RecorderPart):
    def __init__(self, parts: Parts, periodic_tasks: PeriodicTasks) -> None:
        super().__init__(parts)
        self._periodic_tasks = periodic_tasks
        self.prepare_rest: Callable[[], bool] = bool
        """Is called before a rest begins, and now and then during one. It returns whether the rest may begin."""
        self._known: dict[int, list[_Round]] = {}
        """By their signatures. One that has several rounds does not tell its lines, and is always watched."""
        self._remembered_nodes = 0
        self._longest = 0
        self._new_in_a_row = 0
        self.first = self._graphs.nodes.end()
        """The position of the running round's first node."""
        self.path: deque[int] = deque(maxlen=_LONGEST_PATH)
        """The keys of the user's own lookups in this round. It tells two branches with the same graph apart."""
        self._first_module_call = 0
        self._has_sites = False
        """Whether the running round has been given those of a remembered one."""
        self._young_tensors = YoungTensors()
        self._schedule.on_wake = self._recall_beginning
        self._graphs.live_tensors.catch_up = self._find_new_tensors

    def look_at(self, graph: BackwardGraph, site: int) -> None:
        """Compare the graph that ends this round with those of earlier rounds."""
        schedule = self._schedule
        is_whole = schedule.has_watched_round and self.first >= self._graphs.nodes.base
        if schedule.is_resting:
            signature = self._signature(graph, site)
            known = self._known.get(signature, ())
            if len(known) == 1:
                self._take_sites(known[0], known[0].sites)
            else:
                schedule.note_new(signature)
        elif schedule.is_long_run and is_whole:
            is_worth_it = self._new_in_a_row < _EVER_NEW or self._new_in_a_row % _ROUNDS_BETWEEN_COMPARISONS == 0
            is_known = is_worth_it and self._remember(self._signature(graph, site))
            self._new_in_a_row = 0 if is_known else self._new_in_a_row + 1
            if not is_known:
                schedule.keep_watching(len(self._known))  # the more shapes a graph has had, the more are still to come

    def begin_next(self) -> None:
        """End a round, and begin the next one either watched or at rest."""
        schedule = self._schedule
        self.first = self._graphs.nodes.end()
        self.path.clear()
        self._has_sites = False
        can_rest = schedule.end_round() and not self._guard.watched_threads
        if not can_rest:
            schedule.wake()
        elif not schedule.is_resting and self.prepare_rest():
            schedule.rest()
            self._young_tensors = YoungTensors()
        schedule.has_watched_round = not schedule.is_resting
        if self._log.notes.backward_count % _ROUNDS_BETWEEN_TASKS == 0:
            self._find_new_tensors(exactly=False)
            self._periodic_tasks.run()
            if schedule.is_resting:
                self.prepare_rest()
        elif schedule.is_resting:
            self._periodic_tasks.walk_new_graphs()
        self._first_module_call = len(self._log.rows["module_calls"])

    def is_too_long(self) -> bool:
        """Return whether the running round has made more nodes than any that is remembered."""
        return self._graphs.nodes.end() - self.first > self._longest

    def _signature(self, graph: BackwardGraph, site: int) -> int:
        start = node_id(self.first)
        ids = graph.walk.ids
        positions = [node - start for node in ids.values() if node >= start]
        parameters = [leaf.weight for leaf in graph.walk.held_leaves if type(leaf.tensor) is not Tensor]
        length = self._graphs.nodes.end() - self.first
        return hash((site, length, *self.path, *map(type, ids), *positions, *parameters))

    def _remember(self, signature: int) -> bool:
        """Remember the running round. Return whether its signature was known already, with these sites and no others."""
        nodes = self._graphs.nodes
        sites = nodes.sites[self.first - nodes.base :]
        known = self._known.get(signature, [])
        if any(each.sites == sites for each in known):
            return len(known) == 1
        self._remembered_nodes += len(sites) + len(self.path) + _NODES_FOR_A_ROUND
        if self._remembered_nodes > _MAX_REMEMBERED_NODES:
            self._known.clear()
            self._remembered_nodes = 0
        calls = np.frombuffer(self._log.rows["module_calls"][self._first_module_call :], DTYPES["module_calls"])
        calls["time"] -= node_id(self.first)
        operations = nodes.operations[self.first - nodes.base :]
        self._known.setdefault(signature, []).append(_Round(sites, operations, calls, self._packed_path()))
        self._longest = max(self._longest, len(sites))
        return False

    def _packed_path(self) -> "array[int]":
        return array("q", map(hash, self.path))

    def _take_sites(self, known: _Round, sites: "array[int]") -> None:
        """Give the first nodes of the running round these sites, with the calls of modules that a remembered one made."""
        nodes = self._graphs.nodes
        start = self.first - nodes.base
        nodes.sites[start : start + len(sites)] = sites
        calls = known.module_calls.copy()
        calls["time"] += node_id(self.first)
        if len(sites) < len(known.sites):
            calls = calls[calls["time"] < node_id(self.first + len(sites))]
        self._log.rows["module_calls"].frombytes(calls.tobytes())
        self._has_sites = True

    def _recall_beginning(self) -> None:
        """Give sites to the nodes that this round made at rest, where the remembered rounds that fit best all agree."""
        self._find_new_tensors(exactly=True, is_waking=True)
        nodes = self._graphs.nodes
        if self._has_sites or nodes.end() == self.first:
            return
        nodes.walk(self._graphs.live_tensors.roots(), revisit=False, with_saves=False)  # this notes their operations
        start = self.first - nodes.base
        operations = np.array(nodes.operations[start:])
        candidates = [(_agreement(operations, each), each) for known in self._known.values() for each in known]
        length = max(length for length, _ in candidates)
        best = [each for its_length, each in candidates if its_length == length]
        path = self._packed_path()
        best = [each for each in best if each.path[: len(path)] == path] or best
        choices = np.array([each.sites[:length] for each in best], np.intc)
        seen = np.array(nodes.sites[start : start + length], np.intc)
        sites = np.where((seen == NONE) & (choices == choices[0]).all(axis=0), choices[0], seen)
        self._take_sites(best[0], array("i", sites.tolist()))

    def _find_new_tensors(self, exactly: bool, is_waking: bool = False) -> None:
        """Add the tensors with a graph that were made at rest, and that no call has shown us, to the live ones."""
        if (self._schedule.is_resting or is_waking) and self._log.on_recorded_thread():
            began = perf_counter()
            self._position.assign_unseen_nodes()
            self._graphs.live_tensors.add_unseen(self._young_tensors.with_new_graphs(exactly), node_id(self.first))
            seconds = perf_counter() - began
            if seconds > _SECONDS_OF_A_DEAR_SEARCH:  # a program that often needs one is watched at less cost
                self._schedule.budget.gain(seconds)
            self._periodic_tasks.walk_new_graphs()


def _agreement(operations: Rows, known: _Round) -> int:
    """Return how many nodes there are up to the last whose operation is that of the remembered round, before any differs."""
    length = min(len(operations), len(known.operations))
    ours = operations[:length]
    theirs = np.array(known.operations[:length])
    are_known = (ours != NONE) & (theirs != NONE)
    first_difference = np.flatnonzero(are_known & (ours != theirs)).min(initial=length)
    return int(np.flatnonzero(are_known[:first_difference]).max(initial=-1)) + 1
