"""A source with only some of its statements, each still at its own line, and still valid Python.

The lines that open the blocks around a statement have to stay, but lose their strings and comments:

    API_KEY = "sk-1234"
    with tracker.run(token="sk-1234"):        with tracker.run(token=""):
        loss.backward()                           loss.backward()
"""

import ast
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

from workbench.source.code import Code, blocks_of, end_of, first_line_of, start_of


class Excerpts:
    def __init__(self, code: Code) -> None:
        self._code = code

    def first_lines(self) -> list[int]:
        """Return a line of each statement. Keeping that line keeps the statement, or the head of a compound one."""
        return sorted({statement.lineno for statement in self._code.statements})

    def keeping(self, wanted: Collection[int]) -> str:
        """Return the text with the statements that have one of these lines. All other lines are blank."""
        kept: dict[int, str] = {}
        self._keep_in_block(self._code.tree.body, set(wanted), kept)
        kept |= self._as_written([line for line in wanted if 0 < line <= len(self._code.lines)])
        return "".join(kept.get(line, "") + "\n" for line in range(1, max(kept, default=0) + 1))

    def _keep_in_block(self, block: Sequence[ast.stmt], wanted: set[int], kept: dict[int, str]) -> bool:
        """Add the lines of the block's wanted statements, and return whether it has any."""
        statements = [statement for statement in block if not wanted.isdisjoint(_lines_of(statement))]
        for statement in statements:
            inner_blocks = list(blocks_of(statement))
            inner_lines = {line for inner in inner_blocks for each in inner for line in _lines_of(each)}
            own_lines = [line for line in _lines_of(statement) if line not in inner_lines]
            kept |= {line: self._masked[line] for line in own_lines}
            head = [line for line in own_lines if not inner_blocks or line < first_line_of(inner_blocks[0][0])]
            if not wanted.isdisjoint(head):
                kept |= self._as_written([line for line in head if not inner_blocks or self._is_not_a_comment(line)])
            for inner in inner_blocks:
                if not self._keep_in_block(inner, wanted, kept):
                    kept |= self._placeholder(inner)
        return bool(statements)

    def _placeholder(self, block: Sequence[ast.stmt]) -> dict[int, str]:
        """Return the least that can stand for a block. The line may begin with its head, as in `else: stop()`."""
        first = block[0]
        line = first_line_of(first)
        before = self._code.lines[line - 1].encode()[: first.col_offset].decode()
        if not before.strip() and self._code.lines[line - 1].lstrip().startswith("elif"):
            return {}
        if not before.strip():
            return {line: before + "pass"}
        return {each: self._masked[each] for each in range(line, end_of(block[-1]).line + 1)}

    def _is_not_a_comment(self, line: int) -> bool:
        return not self._code.lines[line - 1].lstrip().startswith("#")

    def _as_written(self, lines: Sequence[int]) -> dict[int, str]:
        return {line: self._code.lines[line - 1] for line in lines}

    @cached_property
    def _masked(self) -> dict[int, str]:
        """Every line, with its strings emptied and without its comment."""
        lines = dict(enumerate((line.encode(errors="surrogatepass") for line in self._code.lines), 1))
        for string in sorted(_strings_in(self._code.tree), key=start_of, reverse=True):
            start, end = start_of(string), end_of(string)
            before, after = lines[start.line][: start.column], lines[end.line][end.column :]
            lines |= dict.fromkeys(range(start.line, end.line), b"")
            if start.line == end.line:
                lines[start.line] = before + b'""' + after
            else:
                lines[start.line], lines[end.line] = before + b'(""', b")" + after
        return {
            number: line.partition(b"#")[0].rstrip().decode(errors="surrogatepass") for number, line in lines.items()
        }


def _lines_of(statement: ast.stmt) -> range:
    return range(first_line_of(statement), end_of(statement).line + 1)


def _strings_in(tree: ast.AST) -> Iterator[ast.AST]:
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)):
            yield node
        else:
            waiting += ast.iter_child_nodes(node)
