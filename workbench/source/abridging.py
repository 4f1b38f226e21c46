"""Picks the lines that decide whether an edit leaves valid Python, so that a long source is not parsed for each edit.

These are the statements that the edit touches, the one before and the one after them, and the heads of the blocks around.
"""

import ast
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence

from workbench.source.code import blocks_of, end_of, first_line_of


def far_from(tree: ast.Module, changes: Sequence[range]) -> Iterator[range]:
    """Yield the lines of each run of statements that stands apart from all the changed lines."""
    waiting = [(tree.body, changes)] if tree.body else []
    while waiting:
        block, its_changes = waiting.pop()
        near = _near_statements(block, its_changes)
        yield from _lines_around(block, sorted(near))
        for position, nearby_changes in near.items():
            waiting += [(inner, nearby_changes) for inner in blocks_of(block[position])]


def _near_statements(block: list[ast.stmt], changes: Sequence[range]) -> dict[int, list[range]]:
    """Return the position of each statement that is in or beside a change, with those changes."""
    near = defaultdict(list)
    for change in changes:
        before = bisect_left(block, change.start, key=lambda statement: end_of(statement).line) - 1
        after = bisect_right(block, change.stop - 1, key=first_line_of)
        for position in range(max(before, 0), min(after + 1, len(block))):
            near[position].append(change)
    return near


def _lines_around(block: list[ast.stmt], kept: list[int]) -> Iterator[range]:
    """Yield the lines of a block that lie before, between and after the statements at these positions."""
    start = first_line_of(block[0])
    following = 0
    for position in kept:
        if position > following:
            yield range(start, first_line_of(block[position]))
        start = end_of(block[position]).line + 1
        following = position + 1
    yield range(start, end_of(block[-1]).line + 1)
