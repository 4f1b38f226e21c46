"""What a statement reads, binds and writes to."""

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_ADDING_METHODS = {"append", "appendleft", "extend", "add", "insert", "put", "update", "setdefault"}
_ADDING_FUNCTIONS = {"heappush", "insort"}


def reads(node: ast.AST) -> set[str]:
    names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load)}
    updated = (part.target for part in ast.walk(node) if isinstance(part, ast.AugAssign))
    return names | {target.id for target in updated if isinstance(target, ast.Name)}


def binds(node: ast.AST) -> set[str]:
    """The variables that get a value, leaving out those of comprehensions."""
    own = {part for loop in ast.walk(node) if isinstance(loop, ast.comprehension) for part in ast.walk(loop.target)}
    return {
        part.id
        for part in ast.walk(node)
        if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store) and part not in own
    }


def root(node: ast.AST) -> str:
    """`a` for `a.b[0].c()`."""
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call, ast.Starred)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def key(node: ast.AST) -> str:
    """The last word of a reference, by which two spellings of it are matched: `hidden` for `self.hidden[k]`."""
    while isinstance(node, ast.Subscript):
        if isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str):
            return node.slice.value
        node = node.value
    if isinstance(node, ast.Call) and called(node) in ("setdefault", "get") and isinstance(node.func, ast.Attribute):
        return key(node.func.value)
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def keys_in(node: ast.AST) -> set[str]:
    return {key(part) for part in ast.walk(node) if isinstance(part, (ast.Name, ast.Attribute, ast.Subscript))}


def called(node: ast.AST) -> str:
    """The last word of what a call calls, or ''."""
    return key(node.func) if isinstance(node, ast.Call) else ""


def calls(node: ast.AST, *names: str) -> list[ast.Call]:
    return [part for part in ast.walk(node) if isinstance(part, ast.Call) and called(part) in names]


def keyword(call: ast.AST, name: str) -> ast.keyword | None:
    return next((given for given in getattr(call, "keywords", ()) if given.arg == name), None)


def is_true(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and node.value is True


def written(node: ast.AST) -> ast.expr | None:
    """The expression whose tensor an in-place statement or call changes."""
    if isinstance(node, ast.Expr):
        return written(node.value)
    if isinstance(node, ast.AugAssign):
        return node.target
    if isinstance(node, ast.Assign) and isinstance(node.targets[0], (ast.Subscript, ast.Attribute)):
        return written(node.targets[0])
    if isinstance(node, (ast.Subscript, ast.Attribute)):
        return node.value
    if not isinstance(node, ast.Call):
        return None
    if out := keyword(node, "out"):
        return out.value
    if (
        isinstance(node.func, ast.Attribute)
        and node.func.attr.endswith("_")
        and root(node.func) not in ("torch", "nn", "F")
    ):
        return written(node.func.value) if called(node.func.value).endswith("_") else node.func.value
    return node.args[0] if node.args else None


class Storing(NamedTuple):
    target: ast.expr
    value: ast.expr
    adds: bool
    """Into a container, rather than in place of what was there."""


def storings(statement: ast.stmt) -> Iterator[Storing]:
    if isinstance(statement, ast.Assign):
        for target in statement.targets:
            yield from _assignments(target, statement.value)
    elif isinstance(statement, (ast.AugAssign, ast.AnnAssign)) and statement.value:
        yield Storing(statement.target, statement.value, isinstance(statement.value, ast.List))
    elif isinstance(statement, ast.Expr) and called(call := statement.value) in _ADDING_METHODS:
        assert isinstance(call, ast.Call)
        if isinstance(call.func, ast.Attribute) and call.args:
            yield Storing(call.func.value, call.args[-1], True)
    elif isinstance(statement, ast.Expr) and called(statement.value) in _ADDING_FUNCTIONS:
        assert isinstance(statement.value, ast.Call)
        if len(given := statement.value.args) == 2:
            yield Storing(given[0], given[1], True)


def _assignments(target: ast.expr, value: ast.expr) -> Iterator[Storing]:
    if not isinstance(target, (ast.Tuple, ast.List)):
        yield Storing(target, value, isinstance(target, ast.Subscript) and not isinstance(target.slice, ast.Constant))
        return
    paired = isinstance(value, (ast.Tuple, ast.List)) and len(value.elts) == len(target.elts)
    for position, part in enumerate(target.elts):
        yield from _assignments(part, value.elts[position] if paired else value)  # type: ignore[attr-defined]


def is_fresh_start(value: ast.expr) -> bool:
    """Whether a value is where a total or a collection starts from: 0, [], `torch.zeros(...)` and the like."""
    if isinstance(value, (ast.List, ast.Tuple)):
        return all(map(is_fresh_start, value.elts))
    empty = ("dict", "deque", "defaultdict", "zeros", "zeros_like")
    return (
        isinstance(value, ast.Constant)
        or (isinstance(value, ast.Dict) and all(map(is_fresh_start, value.values)))
        or called(value) in empty
        or (isinstance(value, ast.Call) and called(value) == "list" and not value.args)
        or (isinstance(value, ast.Call) and called(value) == "tensor" and is_fresh_start(value.args[0]))
    )


def fed_by(statements: Sequence[ast.stmt], starts: list[ast.stmt]) -> list[ast.stmt]:
    """The starts, and the statements that compute something from them."""
    found, names = [], set[str]()
    for statement in statements:
        if statement in starts or (reads(statement) & names and binds(statement)):
            found.append(statement)
            names |= binds(statement)
    return found


def feeding(statements: list[ast.stmt], users: list[ast.stmt]) -> list[ast.stmt]:
    """Those of the statements whose results the users need."""
    found, names = [], set[str]()
    for user in reversed(users):
        names = names - binds(user) | reads(user)
    for statement in reversed(statements):
        if binds(statement) & names:
            found.append(statement)
            names |= reads(statement)
    return found[::-1]
