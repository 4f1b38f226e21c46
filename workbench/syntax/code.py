"""A cell or file as a syntax tree, in which the frames of a trace can be found."""

import ast
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from workbench.trace.records import Frame, Source
from workbench.trace.trace import Trace

N = TypeVar("N", bound=ast.AST)
Function = ast.FunctionDef | ast.AsyncFunctionDef
Loop = ast.For | ast.AsyncFor | ast.While

_SHELL_LINE = re.compile(r"^([ \t]*)(?:%%?[A-Za-z]|![^=]).*$", re.MULTILINE)


def parse(text: str) -> ast.Module:
    """Magics and shell commands become `pass`. What still is no Python gives an empty tree."""
    for attempt in (text, _SHELL_LINE.sub(r"\1pass", text)):
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(attempt)
        except (SyntaxError, ValueError, RecursionError):
            continue
    return ast.Module([], [])


class Code:
    def __init__(self, index: int, source: Source) -> None:
        self.index = index
        self.lines = source.text.split("\n")
        self.tree = parse(source.text)
        self.nodes: list[Any] = list(ast.walk(self.tree))
        self.parent: dict[ast.AST, Any] = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        self.statements = sorted((node for node in self.nodes if isinstance(node, ast.stmt)), key=start_of)

    def at(self, frame: Frame) -> Any:
        """The smallest expression or statement that holds all that the frame was evaluating."""
        start, end = (frame.line, frame.column), (frame.end_line, frame.end_column)
        found = [
            node
            for node in self.nodes
            if isinstance(node, (ast.expr, ast.stmt)) and start_of(node) <= start and end <= end_of(node)
        ]
        return found[-1] if found else None

    def around(self, node: ast.AST) -> Iterator[Any]:
        """A node and all that enclose it, innermost first."""
        current: ast.AST | None = node
        while current is not None:
            yield current
            current = self.parent.get(current)

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(outer for outer in self.around(node) if isinstance(outer, ast.stmt))

    def scope(self, node: ast.AST) -> Function | ast.Module:
        return next((outer for outer in self.around(self.parent[node]) if isinstance(outer, Function)), self.tree)

    def loops(self, node: ast.AST) -> list[Loop]:
        """The loop statements around a node within its function, innermost first."""
        scope = self.scope(node)
        return [
            outer for outer in self.around(self.parent[node]) if isinstance(outer, Loop) and self.scope(outer) is scope
        ]

    def block(self, statement: ast.stmt) -> list[ast.stmt]:
        """The list of statements that this one stands in."""
        blocks = (value for _, value in ast.iter_fields(self.parent[statement]) if isinstance(value, list))
        return next(block for block in blocks if statement in block)

    def in_scope(self, scope: ast.AST) -> list[ast.stmt]:
        return [statement for statement in self.statements if self.scope(statement) is scope]

    def text(self, node: ast.AST) -> str:
        (first, column), (last, end_column) = start_of(node), end_of(node)
        lines = [line.encode() for line in self.lines[first - 1 : last]]
        lines[-1] = lines[-1][:end_column]
        lines[0] = lines[0][column:]
        return b"\n".join(lines).decode()


def start_of(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def end_of(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset


class Spot(NamedTuple):
    """A frame of the trace, found in the source."""

    code: Code
    node: Any
    depth: int

    @property
    def statement(self) -> ast.stmt:
        return self.code.statement(self.node)

    @property
    def scope(self) -> Function | ast.Module:
        return self.code.scope(self.statement)


class Program:
    """All the source in a trace, parsed on demand."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._codes: dict[int, Code] = {}
        self._nodes: dict[Frame, Any] = {}

    def code(self, source: int) -> Code:
        if source not in self._codes:
            self._codes[source] = Code(source, self._trace.notes.sources[source])
        return self._codes[source]

    def codes(self) -> list[Code]:
        """Newest cell first, since a later definition replaces an earlier one."""
        sources = self._trace.notes.sources
        order = sorted(range(len(sources)), key=lambda index: -(sources[index].cell or 0))
        return [self.code(index) for index in order if sources[index].text]

    def spot(self, frame: Frame, depth: int) -> Spot | None:
        if not frame.user:
            return None
        code = self.code(frame.source)
        if frame not in self._nodes:
            self._nodes[frame] = code.at(frame)
        return self._nodes[frame] and Spot(code, self._nodes[frame], depth)

    def spots(self, site: int) -> list[Spot]:
        """The user's frames of a site, outermost first."""
        return [spot for depth, frame in enumerate(self._trace.stack(site)) if (spot := self.spot(frame, depth))]

    def innermost(self, site: int) -> Spot | None:
        frames = [(depth, frame) for depth, frame in enumerate(self._trace.stack(site)) if frame.user]
        return self.spot(frames[-1][1], frames[-1][0]) if frames else None
