"""Keeps weak references to the tensors through which the program can still reach a graph."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from torch import Tensor

from workbench.capture import compat
from workbench.capture.live.nodes import Nodes
from workbench.capture.live.saves import tensors_in
from workbench.trace.tables import FIRST_TIME, NONE


@dataclass(slots=True)
class Survivor:
    """A tensor that has outlived a backward."""

    reference: "weakref.ref[Tensor]"
    made: int
    """The time at which the value was made."""
    site: int
    node: int
    """0 for a tensor that was detached from a graph."""
    number: int
    """Survivors are numbered in the order in which they were kept."""


@dataclass(slots=True)
class Bookmark:
    """How far a caller of `tensors_since` has read."""

    survivors: int = 0
    recent: int = 0
    generation: int = 0


class LiveTensors:
    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self.recent: list[weakref.ref[Tensor]] = []
        """Results since the last backward. Most are dead at once, so they cost no more than this."""
        self.survivors: dict[int, Survivor] = {}
        self._detached: list[tuple[weakref.ref[Tensor], int]] = []
        self.data_aliases: dict[int, weakref.ref[Tensor]] = {}
        """What `.data` has returned. Each has a version counter of its own."""
        self.catch_up: Callable[[bool], None] = lambda exactly: None
        """Adds the results of the calls that were not seen: all of them, or those that are quickly found."""
        self._drop_dead_at = 0
        self._survivor_count = 0
        self._generation = 0
        """Goes up whenever entries leave `recent`, which makes the positions in it void."""

    def add_detached(self, tensor: Tensor, source: Tensor, time: int) -> None:
        """Follow a value that has left its graph, since it may be a hidden state."""
        if survivor := self.survivors.get(id(source)):
            self._keep(tensor, survivor.made, survivor.site, 0)
        elif source.requires_grad and compat.node_of(source) is not None:
            self._detached.append((weakref.ref(tensor), time))

    def add(self, value: object) -> None:
        """Add the tensors with a graph in a call's result."""
        self.recent += [weakref.ref(tensor) for tensor in tensors_in(value) if compat.node_of(tensor) is not None]

    def add_unseen(self, tensors: list[Tensor], last_backward: int) -> None:
        """Add tensors whose making was not seen. Those that were made before this time have outlived a backward."""
        for tensor in tensors:
            made = self._nodes.identify(compat.node_of(tensor))
            if made >= last_backward:
                self.recent.append(weakref.ref(tensor))
            elif id(tensor) not in self.survivors:
                self._keep(tensor, made, self._nodes.site_of(made), made)

    def add_data_alias(self, alias: Tensor) -> None:
        self.data_aliases[id(alias)] = weakref.ref(alias, partial(self.data_aliases.pop, id(alias)))

    def drop_references_to(self, *tensors: object) -> None:
        """Drop every weak reference to these tensors, since `swap_tensors` refuses those that have any."""
        for tensor in tensors:
            if weakref.getweakrefcount(tensor):
                self.recent[:] = [reference for reference in self.recent if reference() is not tensor]
                self._detached = [(reference, time) for reference, time in self._detached if reference() is not tensor]
                self.survivors.pop(id(tensor), None)
                self.data_aliases.pop(id(tensor), None)
                self._generation += 1

    def drop_dead(self) -> None:
        """Drop the references to dead tensors. Doing so only when the lists have doubled keeps the cost linear."""
        if len(self.recent) + len(self._detached) > self._drop_dead_at:
            alive = [reference for reference in self.recent if reference() is not None]
            if 2 * len(alive) < len(self.recent):  # for less it does not pay to make the bookmarks void
                self.recent[:] = alive
                self._generation += 1
            self._detached = [(reference, time) for reference, time in self._detached if reference() is not None]
            self._drop_dead_at = 2 * (len(self.recent) + len(self._detached))

    def note_backward(self) -> None:
        """Make survivors of the recent tensors that are still alive, now that a backward has ended."""
        for reference, time in self._detached:
            tensor = reference()
            if tensor is not None:
                self._keep(tensor, time, NONE, 0)
        for reference in self.recent:
            tensor = reference()
            if tensor is None:
                continue
            node = compat.node_of(tensor)
            if node is not None:
                made = self._nodes.identify(node)
                self._keep(tensor, made, self._nodes.site_of(made), made)
        self.recent.clear()
        self._detached.clear()
        self._drop_dead_at = 0
        self._generation += 1

    def add_leftover(self, tensor: Tensor) -> None:
        """Follow a tensor whose graph was built while nothing was recorded, since a backward may have been through it."""
        node = compat.node_of(tensor) if tensor.requires_grad else None
        if node is not None and (made := self._nodes.identify(node)) < FIRST_TIME:
            self._keep(tensor, made, NONE, made)

    def _keep(self, tensor: Tensor, made: int, site: int, node: int) -> None:
        self.survivors.pop(id(tensor), None)  # so that the survivors stay in the order of their numbers
        reference = weakref.ref(tensor, partial(self.survivors.pop, id(tensor)))
        self._survivor_count += 1
        self.survivors[id(tensor)] = Survivor(reference, made, site, node, self._survivor_count)

    def tensors(self) -> Iterator[Tensor]:
        """Yield the live tensors that may have a graph."""
        self.catch_up(True)
        survivors = list(self.survivors.values())
        references = [survivor.reference for survivor in survivors if survivor.node] + self.recent
        for reference in references:
            tensor = reference()
            if tensor is not None:
                yield tensor

    def tensors_since(self, bookmark: Bookmark, exactly: bool = True) -> list[Tensor]:
        """Return at least the tensors that have come since the bookmark, and move that to the present."""
        self.catch_up(exactly)
        first = bookmark.recent if bookmark.generation == self._generation else 0
        references = self.recent[first:]
        references += [survivor.reference for survivor in self._survivors_after(bookmark.survivors)]
        bookmark.survivors = self._survivor_count
        bookmark.recent = len(self.recent)
        bookmark.generation = self._generation
        return [tensor for reference in references if (tensor := reference()) is not None]

    def _survivors_after(self, number: int) -> list[Survivor]:
        try:
            return list(takewhile(lambda survivor: survivor.number > number, reversed(self.survivors.values())))
        except RuntimeError:  # the garbage collector removed one meanwhile
            return list(self.survivors.values())

    def roots(self, since: Bookmark | None = None) -> list[compat.Node]:
        """Return the nodes of all the tensors, or of those that have been seen since a bookmark."""
        tensors = self.tensors() if since is None else self.tensors_since(since, exactly=False)
        # A large graph keeps most of its results alive, so the common case of `node_of` is spelt out.
        nodes = [
            tensor.grad_fn if compat.viewed_tensor(tensor) is None else compat.node_of(tensor) for tensor in tensors
        ]
        return [node for node in nodes if node is not None]
