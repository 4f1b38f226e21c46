"""Tells which statements cannot have run. The trace has only the lines that called torch, so the rest is reasoned."""

import ast
from collections.abc import Sequence
from functools import cached_property

from workbench.source.code import Code, Function, end_of
from workbench.trace.records import Frame


class Reachable:
    def __init__(self, codes: Sequence[Code], frames: Sequence[Frame], failed_at: Frame | None) -> None:
        """`codes` come newest first. `failed_at` is the top-level frame in which the run ended early, if it did."""
        self._codes = codes
        self._seen = {(frame.source, frame.line) for frame in frames if frame.user}
        self._failed_at = failed_at

    def was_seen(self, code: Code, node: ast.stmt) -> bool:
        """Return whether torch was called from within a statement."""
        return any((code.index, line) in self._seen for line in range(node.lineno, end_of(node).line + 1))

    def may_have_run(self, code: Code, statement: ast.stmt) -> bool:
        if self.was_seen(code, statement):
            return True
        scope = code.scope(statement)
        if isinstance(scope, Function):
            return scope in self._functions and not self._is_in_other_branch(code, statement)
        return not self._is_below_failure(code, statement) and not self._is_in_other_branch(code, statement)

    def _is_below_failure(self, code: Code, statement: ast.stmt) -> bool:
        frame = self._failed_at
        outermost = next(outer for outer in code.enclosing(statement) if code.parent[outer] is code.tree)
        return frame is not None and frame.source == code.index and outermost.lineno > frame.end_line

    def _is_in_other_branch(self, code: Code, statement: ast.stmt) -> bool:
        """Return whether it is in a branch that computes with a variable, as its sibling was seen to, and was not seen."""
        for outer in code.enclosing(statement):
            choice = code.parent.get(outer)
            if isinstance(choice, ast.If) and isinstance(outer, ast.stmt):
                own = code.block(outer)
                other = choice.orelse if own is choice.body else choice.body
                computes = any(isinstance(part, ast.BinOp) for each in own for part in ast.walk(each))
                is_seen = any(self.was_seen(code, each) for each in own)
                if computes and not is_seen and any(self.was_seen(code, each) for each in other):
                    return True
        return False

    @cached_property
    def _functions(self) -> set[Function]:
        """The functions that were seen to run, that the top level or one of these mentions, or that Python calls itself."""
        waiting = self._current_functions()
        running: set[Function] = set()
        mentioned = {word for code in self._codes for word in _words(code.tree)}
        while True:
            reached = [(code, function) for code, function in waiting if self._is_called(code, function, mentioned)]
            if not reached:
                return running
            waiting = [entry for entry in waiting if entry not in reached]
            running |= {function for _, function in reached}
            mentioned |= {word for _, function in reached for word in _words(function)}

    def _is_called(self, code: Code, function: Function, mentioned: set[str]) -> bool:
        is_special = function.name.startswith("__") or function.name == "forward" or function.decorator_list
        owner = code.parent[function]
        may_override = isinstance(owner, ast.ClassDef) and any(_is_framework(base) for base in owner.bases)
        return bool(function.name in mentioned or is_special or may_override or self.was_seen(code, function))

    def _current_functions(self) -> list[tuple[Code, Function]]:
        """Return all functions but those of definitions that a later cell has replaced."""
        functions = []
        replaced: set[str] = set()
        for code in self._codes:
            for top in code.tree.body:
                is_current = not code.is_cell or getattr(top, "name", "") not in replaced or self.was_seen(code, top)
                functions += [(code, part) for part in ast.walk(top) if isinstance(part, Function) and is_current]
            if code.is_cell:
                replaced |= {top.name for top in code.tree.body if isinstance(top, Function | ast.ClassDef)}
        return functions


def _is_framework(base: ast.expr) -> bool:
    """A base class other than a plain module may call any method that is overridden, as Lightning's does."""
    return ast.unparse(base).rpartition(".")[2] not in ("Module", "object")


def _words(scope: ast.AST) -> set[str]:
    """Return the names, attributes and strings that a function or the top level mentions, outside inner functions."""
    words = set()
    stack = list(ast.iter_child_nodes(scope))
    while stack:
        node = stack.pop()
        word = getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "value", None)
        if isinstance(word, str):
            words.add(word)
        if not isinstance(node, Function):
            stack += ast.iter_child_nodes(node)
    return words
