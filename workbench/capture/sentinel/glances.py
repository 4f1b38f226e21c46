"""Lets a backward at rest get by with a glance, if its graph is exactly that of an earlier one.

Walking a small graph with ids, and telling each probe of it, takes half as long as a small model's whole iteration. A glance
only lists the nodes. If their operations, order, edges and leaves are as before, and no probe minds, then what was logged for
the earlier round is logged again with new times. The edges outlast the backward, so the full look can still follow afterwards.

Loops over nodes are left to C here, by way of `map`: this code runs once in each iteration, and so always from cold caches.
"""

from collections.abc import Hashable, Iterable
from itertools import chain, repeat
from operator import attrgetter, itemgetter, sub
from typing import NamedTuple

import numpy as np
from torch import Tensor

from workbench.capture import compat
from workbench.capture.compat import Node
from workbench.capture.live import deep_graphs
from workbench.capture.live.memory import number_on_cpu
from workbench.capture.live.nodes import NodeStretch
from workbench.capture.parts import Parts, RecorderPart
from workbench.capture.probe import Glance, Probe, Probes, RunningBackward
from workbench.capture.program.stacks import Location
from workbench.trace.tables import FIRST_TIME, TEMPORARY_LEAVES, Ints, node_id

_MOST_NODES = 1 << 18
_NEXT_FUNCTIONS = attrgetter("next_functions")
_FIRST = itemgetter(0)
_VARIABLE = attrgetter("variable")


class Repeatable(NamedTuple):
    """What was logged of one round's graph."""

    stretch: NodeStretch
    numbers: Ints
    """The ids of the operations that ran, the root's first, and then the rows of the edges and of the calls of modules."""
    are_times: Ints
    """Which of the numbers count from the round's first node."""
    parts: tuple[slice, slice, slice]
    leaf_positions: list[int]
    storages: list[int]
    weights: list[int]


class Glances(RecorderPart):
    def __init__(self, parts: Parts, probes: Probes) -> None:
        super().__init__(parts)
        self._probes = probes
        self._known: dict[Hashable, Repeatable] = {}
        self._known_nodes = 0
        self._match: tuple[Repeatable, Ints] | None = None
        """What the running backward repeats, with the numbers for this round."""

    def begin(self, loss: Tensor, location: Location, path: Iterable[int], first: int) -> Glance | None:
        """Return a glance at the graph of the round that began at the position `first`, if that may be enough.

        `path` tells by which lines the program has come here.
        """
        self._match = None
        root = loss.grad_fn
        if not self._known or root is None or not self._graphs.nodes.is_untouched_from(first):
            return None
        nodes, outline = self._outline(root, (location, *path), first)
        known = self._known.get(outline)
        if known is None:
            return None
        leaves = list(map(_VARIABLE, map(nodes.__getitem__, known.leaf_positions)))
        if list(map(compat.address_of, filter(compat.has_storage, leaves))) != known.storages:
            return None
        numbers = known.numbers + known.are_times * node_id(first)
        self._match = (known, numbers)
        value = number_on_cpu(loss)
        if value is None:
            return None
        ids = numbers[known.parts[0]].tolist()
        glance = Glance(self._log.now(), location.site, value, root, leaves, known.weights, ids)
        return glance if self._probes.all_agree(Probe.before_glance, glance) else None

    def log(self, glance: Glance, first: int) -> None:
        assert self._match is not None
        known, numbers = self._match
        _, edges, module_calls = known.parts
        self._graphs.nodes.repeat(known.stretch, first, glance.time)
        self._log.rows["edges"].frombytes(numbers[edges].tobytes())
        self._log.rows["module_calls"].frombytes(numbers[module_calls].tobytes())

    def remember(
        self, run: RunningBackward, path: Iterable[int], first: int, edges_from: int, module_calls_from: int
    ) -> None:
        """Keep what a plain backward at rest has just logged, in two tables from these places on, unless that is known."""
        if run.loss is None:  # as on a GPU, where `begin` would list each graph only to refuse it
            return
        start = node_id(first)
        ids = run.graph.walk.ids
        if self._match or not all(node >= start or TEMPORARY_LEAVES < node < 0 for node in ids.values()):
            return
        if len(ids) > deep_graphs.SAFE_DEPTH:  # only a walk makes so large a graph safe to free
            return
        self._known_nodes += self._graphs.nodes.end() - first
        if self._known_nodes > _MOST_NODES:
            self._known.clear()
            self._known_nodes = 0
        nodes, outline = self._outline(run.roots[0], (run.location, *path), first)
        leaves: dict[int, Node] = {position: node for position, node in enumerate(nodes) if ids[node] < 0}
        operations = [ids[node] for node in nodes if ids[node] > 0]
        edges = self._log.rows["edges"][edges_from:]
        numbers = np.array([*operations, *edges, *self._log.rows["module_calls"][module_calls_from:]])
        are_times = (numbers >= FIRST_TIME).astype(np.int64)
        after_edges = len(operations) + len(edges)
        self._known[outline] = Repeatable(
            stretch=self._graphs.nodes.stretch_from(first),
            numbers=numbers - are_times * start,
            are_times=are_times,
            parts=(slice(len(operations)), slice(len(operations), after_edges), slice(after_edges, None)),
            leaf_positions=list(leaves),
            storages=[compat.storage_of(node.variable) for node in leaves.values()],
            weights=[~ids[node] for node in leaves.values()],
        )

    def _outline(self, root: Node, way: Hashable, first: int) -> tuple[list[Node], Hashable]:
        """Return the nodes below a root, and all that tells their graph from another but for its leaves."""
        nodes = [root]
        positions = {None: -1, root: 0}
        edges = []
        for below in map(_FIRST, chain.from_iterable(map(_NEXT_FUNCTIONS, nodes))):  # this also gets to the new ones
            if below not in positions:
                positions[below] = len(nodes)
                nodes.append(below)
            edges.append(positions[below])
        end = compat.next_sequence_nr()
        ages = map(
            sub, repeat(end), map(min, map(compat.sequence_nr_of, nodes), repeat(end))
        )  # a leaf has the greatest of all numbers
        return nodes, (way, self._graphs.nodes.end() - first, *map(type, nodes), *ages, *edges)
