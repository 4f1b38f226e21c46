"""Folds the operations within one module: those of each child into one item, and items that repeat into one."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workbench.analysis.modules import ModelPart
from workbench.analysis.run import Run
from workbench.analysis.saved_memory import IterationGraph
from workbench.trace.tables import NONE, Ints

_LONGEST_PATTERN = 24
_MIN_FOLDED_ITEMS = 4
"""Fewer than this many plain layers or operations are easier to read as they are."""


@dataclass
class Item:
    """An operation, a stretch of operations in one child, or some items that repeat."""

    positions: Ints
    """Where its nodes are in the graph."""
    module: ModelPart | None = None
    parts: "tuple[Item, ...]" = ()
    repeats: int = 1


class _Repetition(NamedTuple):
    length: int
    repeats: int


def shown_children(module: ModelPart) -> list[ModelPart]:
    """Return a module's children. In place of one that is never called, such as a `ModuleList`, come its own."""
    children = []
    for child in module.children:
        children += shown_children(child) if child.children and not child.was_called else [child]
    return children


def shown_parent(module: ModelPart) -> ModelPart | None:
    """Return the module among whose `shown_children` this one is."""
    around = list(module.with_ancestors())[1:]
    return next((outer for outer in around if outer.was_called or outer.parent is None), None)


def items_in(graph: IterationGraph, module: ModelPart) -> list[Item]:
    """Return, in the order in which they ran, a module's own operations and each stretch in one of its children."""
    positions = np.flatnonzero(module.contains(graph.modules))
    if not len(positions):
        return []
    children = shown_children(module)
    owners = np.full(len(positions), NONE)
    for number, child in enumerate(children):
        owners[child.contains(graph.modules[positions])] = number
    starts = np.flatnonzero(np.append(True, (owners[1:] != owners[:-1]) | (owners[1:] == NONE)))
    stretches = zip(np.split(positions, starts[1:]), owners[starts].tolist(), strict=True)
    return [Item(stretch, None if owner == NONE else children[owner]) for stretch, owner in stretches]


def folded(run: Run, graph: IterationGraph, items: list[Item]) -> list[Item]:
    """Return the items with one in place of each run of repeats, such as twelve blocks or the steps of a recurrence."""
    numbers: dict[Hashable, int] = {}
    kinds = [numbers.setdefault(_kind(run, graph, item), len(numbers)) for item in items]
    result = []
    start = 0
    while start < len(items):
        length, repeats = _longest_repetition(kinds, start)
        parts = items[start : start + length * repeats]
        has_blocks = any(part.module and part.module.children for part in parts)
        if repeats > 1 and (has_blocks or len(parts) >= _MIN_FOLDED_ITEMS):
            positions = np.concatenate([part.positions for part in parts])
            result.append(Item(positions, parts=tuple(parts), repeats=repeats))
            start += len(parts)
        else:
            result.append(items[start])
            start += 1
    return result


def _kind(run: Run, graph: IterationGraph, item: Item) -> Hashable:
    """Return what items must have in common to be repeats of each other."""
    if item.module is None:
        node = graph.nodes[item.positions[0]]
        return int(node["site"]), int(node["operation"])
    # `blocks.0` and `blocks.1` can be repeats, but `query` and `key` are not.
    stem = item.module.name.rstrip("]").rstrip("0123456789")
    parts = list(item.module.with_descendants())
    layouts = tuple(run.notes.weights[weight].layout for part in parts for weight in part.parameters.values())
    return stem, tuple(part.class_name for part in parts), layouts


def _longest_repetition(kinds: list[int], start: int) -> _Repetition:
    """Return the pattern at this position whose repeats cover the most items."""
    best = _Repetition(1, 1)
    for length in range(1, _LONGEST_PATTERN + 1):
        end = start + length
        while end < len(kinds) and kinds[end] == kinds[end - length]:
            end += 1
        repeats = (end - start) // length
        if repeats > 1 and length * repeats > best.length * best.repeats:
            best = _Repetition(length, repeats)
    return best
