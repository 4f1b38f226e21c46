"""Which values a statement uses and defines: in variables, attributes and containers.

A value is known by its path, such as `rows` or `self.code`. An index is not a part of a path.
"""

import ast
from collections.abc import Iterable, Iterator, Sequence

from workbench.source import variables
from workbench.source.assignments import assignments
from workbench.source.code import Code, Function, Loop
from workbench.source.remembering import remembered


def path_of(node: ast.AST) -> str:
    """Return `self.rows` for `self.rows[k].data`, and '' for a computation."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Subscript):
        return path_of(node.value)
    if isinstance(node, ast.Attribute):
        owner = path_of(node.value)
        is_below_index = any(isinstance(part, ast.Subscript) for part in ast.walk(node.value))
        return owner if is_below_index or not owner else f"{owner}.{node.attr}"
    return ""


def uses(*nodes: ast.AST) -> set[str]:
    """Return the paths whose values the code reads, leaving out the variables of its comprehensions."""
    return {path for node in nodes for path in _uses(node)}


@remembered
def _uses(node: ast.AST) -> set[str]:
    private = variables.binds(*(part.target for part in ast.walk(node) if isinstance(part, ast.comprehension)))
    return {path for path in _read_paths(node) if path.partition(".")[0] not in private}


def _read_paths(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.AugAssign):
        yield path_of(node.target)
    is_reference = isinstance(node, (ast.Name, ast.Attribute)) and path_of(node)
    if is_reference and not any(isinstance(part, ast.Subscript) for part in ast.walk(node)):
        if isinstance(getattr(node, "ctx", None), ast.Load):
            yield path_of(node)
        return
    for child in ast.iter_child_nodes(node):
        yield from _read_paths(child)


def defines(*statements: ast.stmt) -> set[str]:
    """Return the paths that the statements assign to, add to or write to."""
    paths = variables.binds(*statements)
    for part in (part for statement in statements for part in ast.walk(statement) if isinstance(part, ast.stmt)):
        paths |= {path_of(assignment.target) for assignment in assignments(part)}
    return paths - {""}


@remembered
def replaces(statement: ast.stmt) -> frozenset[str]:
    """Return the paths whose old values are gone after a statement, and which it does not read."""
    if not isinstance(statement, (ast.Assign, ast.AnnAssign)):
        return frozenset()
    targets = [each.target for each in assignments(statement) if not isinstance(each.target, ast.Subscript)]
    return frozenset(path for path in map(path_of, targets) if not touches({path}, _uses(statement)))


def touches(defined: Iterable[str], used: set[str]) -> bool:
    """Return whether one of the paths is used, as a whole or in part."""
    return any(path in used or any(_is_part_or_whole(path, other) for other in used) for path in defined)


def _is_part_or_whole(path: str, other: str) -> bool:
    return other.startswith(f"{path}.") or path.startswith(f"{other}.")


def reads_first(statements: Iterable[ast.stmt], path: str) -> bool | None:
    """Return True if the statements may read a value, False if they surely replace it first, and otherwise None."""
    may_have_left = False
    for statement in statements:
        found = False if path in replaces(statement) else _reads_first_within(statement, path)
        if found is not None:
            return None if may_have_left and not found else found
        may_have_left |= any(isinstance(part, ast.Break | ast.Continue) for part in _outside_loops(statement))
    return None


def _reads_first_within(statement: ast.stmt, path: str) -> bool | None:
    if isinstance(statement, ast.With):
        return touches({path}, uses(*statement.items)) or reads_first(statement.body, path)
    if isinstance(statement, ast.For) and not touches({path}, uses(statement.iter, *statement.orelse)):
        is_read = path not in variables.binds(statement.target) and reads_first(statement.body, path)
        return True if is_read else None  # the loop may not run at all
    return True if touches({path}, _uses(statement)) else None


def _outside_loops(node: ast.AST) -> Iterator[ast.AST]:
    if not isinstance(node, Loop):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _outside_loops(child)


def can_pass(moved: Sequence[ast.stmt], passed: Sequence[ast.stmt]) -> bool:
    """Return whether some statements can move below others, with no variable changing its meaning for either."""
    results_are_read = any(reads_first(passed, name) for name in variables.binds(*moved))
    inputs_change = any(reads_first(moved, name) for name in variables.binds(*passed))
    return not results_are_read and not inputs_change


def is_read_after(code: Code, statement: ast.stmt, path: str) -> bool:
    """Return whether the value that a path has after a statement may be read, within the same function or cell."""
    for outer in code.enclosing(statement):
        if isinstance(outer, Function):
            break
        if outer is not statement and isinstance(outer, Loop) and _next_iteration_reads(code, outer, path):
            return True
        if isinstance(outer, ast.stmt):
            later = code.mentioning(outer, _deciding_words(path), skip=1)
            if (found := reads_first(later, path)) is not None:
                return found
    return False


def _next_iteration_reads(code: Code, loop: Loop, path: str) -> bool:
    body = code.mentioning(loop.body[0], _deciding_words(path))
    if isinstance(loop, ast.While):
        return touches({path}, uses(loop.test)) or bool(reads_first(body, path))
    return path not in variables.binds(loop.target) and bool(reads_first(body, path))


def _deciding_words(path: str) -> list[str]:
    """Return the words without which a statement has no say in `reads_first`."""
    return [path.partition(".")[0], "break", "continue"]


def statements_before(code: Code, statement: ast.stmt) -> list[ast.stmt]:
    """Return what stands above a statement in its own block and in the blocks around it, within its function."""
    found: list[ast.stmt] = []
    for outer in code.enclosing(statement):
        if isinstance(outer, Function):
            break
        if isinstance(outer, ast.stmt):
            found = code.block(outer)[: code.position(outer)] + found
    return found


def statements_after(code: Code, statement: ast.stmt) -> list[ast.stmt]:
    """Return what follows a statement, up to the end of the innermost loop or function."""
    found: list[ast.stmt] = []
    for outer in _up_to_loop(code, statement):
        found += code.block(outer)[code.position(outer) + 1 :]
    return found


def mentions_after(code: Code, statement: ast.stmt, *words: str) -> Iterator[ast.stmt]:
    """Yield those of `statements_after` that hold one of the words."""
    for outer in _up_to_loop(code, statement):
        yield from code.mentioning(outer, words, skip=1)


def _up_to_loop(code: Code, statement: ast.stmt) -> Iterator[ast.stmt]:
    """Yield a statement and those around it, within the innermost loop or function."""
    for outer in code.enclosing(statement):
        if outer is not statement and isinstance(outer, Function | Loop):
            break
        if isinstance(outer, ast.stmt):
            yield outer
