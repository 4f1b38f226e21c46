"""Makes the splices of a repair, so that the user's formatting and comments stay as they are."""

import ast
import re
from collections.abc import Iterable

from workbench.repair.edits import Splice
from workbench.syntax.code import Code, Spot, end_of, start_of


class NoRoom(Exception):
    """The source is laid out so that whole lines cannot be moved, as in `if done: a(); b()`."""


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


def indentation(code: Code, first: ast.stmt, last: ast.stmt | None = None) -> str:
    """Of a statement that has its lines to itself, or of several that share them."""
    line = code.lines[first.lineno - 1]
    indent = line[: len(line) - len(line.lstrip())]
    end_line, end_column = end_of(last or first)
    rest = code.lines[end_line - 1].encode()[end_column:].decode()
    if len(indent.encode()) != first.col_offset or not re.fullmatch(r"\s*;?\s*(#.*)?", rest):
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
    first = next(other for other in code.block(statement) if other.lineno == statement.lineno)
    return Splice(code, position, position, _block(lines, indentation(code, first, statement)))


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


def at_end_of_turn(spot: Spot, lines: list[str]) -> Splice:
    statement = spot.statement
    while isinstance(parent := spot.code.parent[statement], (ast.With, ast.Try)):
        statement = parent
    block = spot.code.block(statement)
    leaves = isinstance(block[-1], (ast.Return, ast.Continue, ast.Break))
    return before(spot.code, block[-1], lines) if leaves else after(spot.code, block[-1], lines)
