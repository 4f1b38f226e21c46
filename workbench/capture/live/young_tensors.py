"""Finds the tensors that were made while no call to torch was seen.

Python's garbage collector keeps new objects in a short list of their own, so this takes microseconds. Each collection
moves the survivors on by one generation, and then that generation is searched too.
"""

import gc
from collections.abc import Iterator
from functools import partial
from itertools import chain, compress
from operator import attrgetter
from typing import Any

from torch import Tensor

from workbench.capture import compat

_REQUIRES_GRAD = attrgetter("requires_grad")
_is_tensor_class = partial(type.__subclasscheck__, Tensor)


class YoungTensors:
    def __init__(self) -> None:
        self._first_number = compat.next_sequence_nr()
        self._collections = gc.get_stats()
        self._owed_from: int | None = None
        """The first sequence number whose tensor may have got into the oldest generation unseen."""

    def with_new_graphs(self, exactly: bool) -> list[Tensor]:
        """Return the living tensors whose nodes this thread has made since the last call.

        The oldest generation holds all of the program's objects. So unless `exactly` is set, a search of that is put off.
        """
        numbers = range(self._first_number, compat.next_sequence_nr())
        self._first_number = numbers.stop
        tensors = self._search_young_generations(numbers.start) if numbers else []
        if exactly and self._owed_from is not None:
            numbers = range(self._owed_from, numbers.stop)
            tensors += _tensors_in(2)
            self._owed_from = None
        with_graph = filter(_REQUIRES_GRAD, tensors)
        return [
            tensor
            for tensor in with_graph
            if (node := compat.node_of(tensor)) and compat.sequence_nr_of(node) in numbers
        ]

    def _search_young_generations(self, first_number: int) -> list[Tensor]:
        """A collection can come at any allocation, so whether there was one is asked only after each search."""
        earlier = self._collections
        tensors = _tensors_in(0)
        self._collections = gc.get_stats()
        if self._collections != earlier:
            tensors += _tensors_in(1)
            self._collections = gc.get_stats()
        if self._collections[1:] != earlier[1:] and self._owed_from is None:
            self._owed_from = first_number
        return tensors


def _tensors_in(generation: int) -> list[Tensor]:
    """Return the tensors among the objects of one generation.

    The three steps run within one call of a function in C, so that no other thread runs while we hold all those objects.
    Python cannot finish building a tuple that somebody else refers to.
    """
    objects: list[Any] = []
    collecting: Iterator[Tensor] = filter(None, map(objects.extend, map(gc.get_objects, [generation])))
    choosing = compress(objects, map(_is_tensor_class, map(type, objects)))
    letting_go: Iterator[Tensor] = filter(None, map(list.clear, [objects]))
    return list(chain(collecting, choosing, letting_go))
