"""Walks the edges of a trace. Graphs can have millions of nodes, so nothing here recurses or builds an object for each."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Container, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from workbench.trace.tables import TEMPORARY_LEAVES, Rows
from workbench.trace.trace import Trace


class Edge(NamedTuple):
    """A node, and one of its `next_functions`."""

    consumer: int
    producer: int


def weight_of(leaf: int) -> int | None:
    """Return the weight that a leaf stands for, or None for any other node."""
    return ~leaf if TEMPORARY_LEAVES < leaf < 0 else None


class _Lookup:
    def __init__(self, keys: Rows, values: Rows) -> None:
        self._keys, self._values = np.ascontiguousarray(keys).data, np.ascontiguousarray(values).data

    def __call__(self, key: int) -> Sequence[int]:
        return self._values[bisect_left(self._keys, key) : bisect_right(self._keys, key)]


class Edges:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    @cached_property
    def inputs(self) -> Callable[[int], Sequence[int]]:
        """A node's `next_functions`, in order."""
        return _Lookup(self._trace.edges["time"], self._trace.edges["input"])

    @cached_property
    def consumers(self) -> Callable[[int], Sequence[int]]:
        edges = self._trace.edges
        order = np.argsort(edges["input"], kind="stable")
        return _Lookup(edges["input"][order], edges["time"][order])

    @cached_property
    def _freed(self) -> Callable[[int], Sequence[int]]:
        return _Lookup(self._trace.node_ids, self._trace.nodes["freed"])

    def is_freed(self, node: int, by: int) -> bool:
        return any(0 < time < by for time in self._freed(node))

    def below(self, roots: Iterable[int], unless_freed_by: int = 0) -> set[int]:
        """Return the roots and all that they depend on, leaves included. The walk can stop at freed nodes."""
        if not unless_freed_by:
            return _closure(roots, self.inputs)
        return _closure(roots, lambda node: () if self.is_freed(node, unless_freed_by) else self.inputs(node))

    def newly_below(self, roots: Iterable[int], known: set[int], unless_freed_by: int) -> set[int]:
        """Return what `below` would add to nodes that it has returned before, without walking through those again."""

        def step(node: int) -> list[int]:
            inputs = () if self.is_freed(node, unless_freed_by) else self.inputs(node)
            return [below for below in inputs if below not in known]

        return _closure(set(roots) - known, step)

    def below_without(self, roots: Iterable[int], is_cut: Callable[[Edge], bool]) -> set[int]:
        """Return what the roots would still depend on if some edges were gone."""
        return _closure(roots, lambda node: [below for below in self.inputs(node) if not is_cut(Edge(node, below))])

    def above(self, nodes: Iterable[int]) -> set[int]:
        """Return the nodes and all that depend on them."""
        return _closure(nodes, self.consumers)

    def above_among(self, nodes: Iterable[int], among: Container[int]) -> set[int]:
        """Return the nodes and all that depend on them by way of these others."""
        return _closure(nodes, lambda node: [above for above in self.consumers(node) if above in among])

    def weights_below(self, roots: Iterable[int]) -> list[int]:
        """Return the weights that the roots depend on. A long recurrence shows them all in its last step."""
        found: set[int] = set()

        def step(node: int) -> Sequence[int]:
            inputs = self.inputs(node) if len(found) < len(self._leaves_of_weights) else ()
            found.update(self._leaves_of_weights.intersection(inputs))
            return inputs

        return sorted(weight for node in _closure(roots, step) if (weight := weight_of(node)) is not None)

    @cached_property
    def _leaves_of_weights(self) -> set[int]:
        inputs = self._trace.edges["input"]
        return set(np.unique(inputs[(inputs > TEMPORARY_LEAVES) & (inputs < 0)]).tolist())


def _closure(start: Iterable[int], step: Callable[[int], Sequence[int]]) -> set[int]:
    found = set(start)
    stack = list(found)
    while stack:
        for other in step(stack.pop()):
            if other not in found:
                found.add(other)
                stack.append(other)
    return found
