"""Finds the tensors that were made while no call to torch was seen.

Python's garbage collector keeps new objects in a short list of their own, so this takes microseconds. Each collection
moves the survivors on by one generation, and then that generation is searched too.
"""

import gc
from functools import partial
from itertools import chain, compress, tee
from typing import Any

from torch import Tensor

from workbench.capture import compat

_is_tensor_class = partial(type.__subclasscheck__, Tensor)


class YoungTensors:
    def __init__(self) -> None:
        self._first_number = compat.next_sequence_nr()
        self._collections = gc.get_stats()

    def with_new_graphs(self) -> list[Tensor]:
        """Return the living tensors whose nodes this thread has made since the last call."""
        numbers = range(self._first_number, compat.next_sequence_nr())
        earlier = self._collections
        self._first_number = numbers.stop
        self._collections = gc.get_stats()
        if not numbers:
            return []
        generations = 3 if self._collections[1:] != earlier[1:] else 2 if self._collections != earlier else 1
        # This runs wholly in C: another thread must not find the tuple that it is still building in our list.
        objects, same_objects = tee(chain.from_iterable(map(gc.get_objects, range(generations))))
        tensors: list[Any] = list(compress(objects, map(_is_tensor_class, map(type, same_objects))))
        nodes = [compat.node_of(tensor) if tensor.requires_grad else None for tensor in tensors]
        return [tensor for tensor, node in zip(tensors, nodes, strict=True) if node and node._sequence_nr() in numbers]
