"""Repairs as data, and the making of line edits that keep the user's formatting and comments."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, NamedTuple

from workbench.syntax.code import Code, end_of, parse, start_of

Action = Literal[
    "out_of_place",
    "own_copy",  # out of place, on an argument that the caller will no longer see changed
    "clone",
    "keep_copies",
    "copy_array",
    "save_for_backward",
    "detach_state",
    "restart_state",
    "detach_stored",
    "detach_constant",
    "detach_shared",
    "detach_logged",
    "reset",
    "recompute",
    "move_forward",
    "move_write",
    "move_checked_write",
    "retain",
    "create_graph",
    "no_grad",
    "no_grad_loop",
    "plain_buffer",
    "clone_view",
    "guard",
    "no_broadcast",
]

KEEPS_GRADIENTS: frozenset[Action] = frozenset(
    {"out_of_place", "clone", "keep_copies", "copy_array", "save_for_backward"}
)
"""After these, backward gives what it would have given had every saved tensor been copied."""


class Edit(NamedTuple):
    source: int
    line: int
    remove: int
    insert: str


class Splice(NamedTuple):
    """New text for a range of a source. Columns count UTF-8 bytes."""

    code: Code
    start: tuple[int, int]
    end: tuple[int, int]
    text: str


@dataclass(frozen=True)
class Repair:
    action: Action
    subject: str
    splices: tuple[Splice, ...]
    loses: tuple[str, ...] = ()
    """The parameters that this backward would no longer reach at all."""
    weakens: tuple[str, ...] = ()
    """The parameters that it would no longer reach by this way."""
    drops_retain_graph: bool = False
    also_repairs: int = 0
    """How many other findings of the same backward its edits take care of."""

    def plus(self, splices: Iterable[Splice]) -> "Repair":
        return replace(self, splices=tuple(dict.fromkeys((*self.splices, *splices))))

    def edits(self) -> list[Edit]:
        """Empty if the splices get in each other's way or do not leave valid Python."""
        by_code: dict[Code, list[Splice]] = defaultdict(list)
        for splice in self.splices:
            by_code[splice.code].append(splice)
        found = [_edits(code, sorted(splices, key=lambda s: (s.start, s.end))) for code, splices in by_code.items()]
        return [edit for edits in found for edit in edits] if all(found) else []


def apply(text: str, edits: Iterable[Edit]) -> str:
    lines = text.split("\n")
    for edit in sorted(edits, key=lambda edit: -edit.line):
        lines[edit.line - 1 : edit.line - 1 + edit.remove] = edit.insert.split("\n")[:-1]
    return "\n".join(lines)


def _edits(code: Code, splices: list[Splice]) -> list[Edit]:
    if any(one.end > other.start for one, other in pairwise(splices)):
        return []
    groups: list[list[Splice]] = []
    for splice in splices:
        if groups and splice.start[0] <= groups[-1][-1].end[0]:
            groups[-1].append(splice)
        else:
            groups.append([splice])
    edits = [edit for group in groups if (edit := _edit(code, group))]
    return edits if parse(apply("\n".join(code.lines), edits)).body else []


def _edit(code: Code, group: list[Splice]) -> Edit | None:
    first, last = group[0].start[0], group[-1].end[0]
    old = [*code.lines, ""][first - 1 : last]
    data = "".join(line + "\n" for line in old).encode()

    def offset(position: tuple[int, int]) -> int:
        return sum(len(line.encode()) + 1 for line in old[: position[0] - first]) + position[1]

    for splice in reversed(group):
        data = data[: offset(splice.start)] + splice.text.encode() + data[offset(splice.end) :]
    new = data.decode().split("\n")[:-1]
    while old and new and old[-1] == new[-1]:
        old, new = old[:-1], new[:-1]
    while old and new and old[0] == new[0]:
        old, new, first = old[1:], new[1:], first + 1
    return Edit(code.index, first, len(old), "".join(line + "\n" for line in new)) if old or new else None


def swap(code: Code, node: ast.AST, text: str) -> Splice:
    return Splice(code, start_of(node), end_of(node), text)


def is_atom(code: Code, node: ast.AST) -> bool:
    """Whether a method call or an operator can be put next to it as it stands."""
    atoms = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.List, ast.Dict, ast.ListComp)
    return isinstance(node, atoms) or (isinstance(node, ast.Tuple) and code.text(node).startswith("("))


def followed_by(code: Code, node: ast.AST, suffix: str) -> list[Splice]:
    """Insertions only, so that edits inside the expression can go with them."""
    if is_atom(code, node):
        return [Splice(code, end_of(node), end_of(node), suffix)]
    return [Splice(code, start_of(node), start_of(node), "("), Splice(code, end_of(node), end_of(node), ")" + suffix)]


def without_argument(code: Code, call: ast.Call, argument: ast.AST) -> Splice:
    arguments = sorted([*call.args, *call.keywords], key=start_of)
    position = next(index for index, other in enumerate(arguments) if other is argument)
    if position:
        return Splice(code, end_of(arguments[position - 1]), end_of(argument), "")
    if len(arguments) > 1:
        return Splice(code, start_of(argument), start_of(arguments[1]), "")
    return Splice(code, end_of(call.func), end_of(call), "()")


def with_keyword(code: Code, call: ast.Call, name: str, value: str) -> Splice:
    if given := next((keyword for keyword in call.keywords if keyword.arg == name), None):
        return swap(code, given.value, value)
    if arguments := sorted([*call.args, *call.keywords], key=start_of):
        return Splice(code, end_of(arguments[-1]), end_of(arguments[-1]), f", {name}={value}")
    return Splice(code, end_of(call.func), end_of(call), f"({name}={value})")


class NoRoom(Exception):
    """The source is laid out so that whole lines cannot be moved, as in `if done: a(); b()`."""


def indentation(code: Code, statement: ast.stmt) -> str:
    line = code.lines[statement.lineno - 1]
    indent = line[: len(line) - len(line.lstrip())]
    rest = code.lines[end_of(statement)[0] - 1].encode()[end_of(statement)[1] :].decode()
    if len(indent.encode()) != statement.col_offset or not re.fullmatch(r"\s*;?\s*(#.*)?", rest):
        raise NoRoom
    return indent


def _first_line(code: Code, statement: ast.stmt) -> int:
    """Comments directly above a statement go where it goes."""
    line, indent = statement.lineno, indentation(code, statement)
    while line > 1 and code.lines[line - 2].startswith(indent + "#"):
        line -= 1
    return line


def lines_of(code: Code, statement: ast.stmt) -> list[str]:
    """A statement's lines without their common indentation."""
    indent = indentation(code, statement)
    if any(
        isinstance(part, ast.Constant) and isinstance(part.value, str) and "\n" in code.text(part)
        for part in ast.walk(statement)
    ):
        raise NoRoom  # indenting would change the string
    return [line.removeprefix(indent) for line in code.lines[_first_line(code, statement) - 1 : end_of(statement)[0]]]


def _block(lines: Iterable[str], indent: str) -> str:
    return "".join((indent + line if line.strip() else "") + "\n" for line in lines)


def before(code: Code, statement: ast.stmt, lines: Iterable[str]) -> Splice:
    position = (_first_line(code, statement), 0)
    return Splice(code, position, position, _block(lines, indentation(code, statement)))


def after(code: Code, statement: ast.stmt, lines: Iterable[str]) -> Splice:
    position = (end_of(statement)[0] + 1, 0)
    return Splice(code, position, position, _block(lines, indentation(code, statement)))


def without(code: Code, statement: ast.stmt) -> Splice:
    return Splice(code, (_first_line(code, statement), 0), (end_of(statement)[0] + 1, 0), "")


def under(code: Code, statements: list[ast.stmt], header: str) -> Splice:
    """Put neighbouring statements under a `with`."""
    indent = indentation(code, statements[0])
    for statement in statements:
        lines_of(code, statement)
    first, last = statements[0].lineno, end_of(statements[-1])[0]
    step = "\t" if "\t" in indent else "    "
    body = (step + line.removeprefix(indent) for line in code.lines[first - 1 : last])
    return Splice(code, (first, 0), (last + 1, 0), _block([header, *body], indent))


def needs_torch(code: Code, others: Iterable[Code]) -> list[Splice]:
    """An import, if `torch` is not yet a name here. Cells share their names; a file has its own."""
    for other in (code, *others):
        for node in other.nodes:
            if isinstance(node, ast.Import) and any(
                a.name.partition(".")[0] == "torch" and not a.asname for a in node.names
            ):
                return []
    body = [s for s in code.tree.body if not isinstance(s, ast.Pass) and getattr(s, "module", "") != "__future__"]
    first = body[bool(ast.get_docstring(code.tree)) and len(body) > 1]
    position = (min([first.lineno, *(d.lineno for d in getattr(first, "decorator_list", ()))]), 0)
    return [Splice(code, position, position, "import torch\n")]
