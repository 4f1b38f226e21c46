"""Finds the statements of a block that hold a word, without reading the others."""

import ast
import heapq
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby


class BlockIndex:
    """A word is a variable, an attribute, a string, `break` or `continue`, at any depth of a statement."""

    def __init__(self, statements: list[ast.stmt]) -> None:
        self.statements = statements

    def mentioning(self, words: Iterable[str], start: int) -> Iterator[ast.stmt]:
        """Yield in order the statements that hold one of the words, from the position `start` on."""
        merged = heapq.merge(*(self._positions_from(word, start) for word in words))
        for position, _ in groupby(merged):
            yield self.statements[position]

    def _positions_from(self, word: str, start: int) -> Iterator[int]:
        positions = self._positions.get(word, [])
        for index in range(bisect_left(positions, start), len(positions)):
            yield positions[index]

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for position, statement in enumerate(self.statements):
            for word in set(map(_word_of, ast.walk(statement))):
                found[word].append(position)
        return found


def _word_of(node: ast.AST) -> str:
    match node:
        case ast.Name(id=word) | ast.Attribute(attr=word) | ast.Constant(value=str(word)):
            return word
        case ast.Break():
            return "break"
        case ast.Continue():
            return "continue"
    return ""
