"""Finds a saved tensor among the operands of the user's expression."""

import ast
import heapq
from collections import defaultdict
from typing import NamedTuple

from workbench.findings.context import Context
from workbench.findings.shared.changes.finding import Changed
from workbench.source import variables
from workbench.source.assignments import assignments
from workbench.source.code import Code, Function, Position, Scope, start_of
from workbench.source.program import SourceLocation
from workbench.source.remembering import remembered

NO_TENSOR = (ast.Constant, ast.Lambda, ast.JoinedStr, ast.Starred, ast.ListComp, ast.GeneratorExp, ast.Dict, ast.Slice)
_DESCRIPTIONS = {"shape", "size", "dim", "device", "dtype", "len", "numel", "item", "ndim"}
_VIEWS = {"T", "mT", "t", "view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute", "expand",
          "expand_as", "detach", "to", "float", "long", "contiguous", "data", "narrow", "select", "unbind", "chunk",
          "split", "from_numpy", "as_tensor"}  # fmt: skip


def operands_of(context: Context, saving: SourceLocation, site: int) -> list[ast.expr]:
    """Return the parts of the operation at a site that may be tensors."""
    operands = []
    for given in [*_receiver(context, saving, site), *_given_to(saving.node)]:
        operands += given.elts if variables.is_sequence(given) else [given]
    return [operand for operand in operands if not isinstance(operand, NO_TENSOR) and not _is_signed_number(operand)]


def _given_to(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.BinOp():
            return [node.left, node.right]
        case ast.AugAssign():
            return [node.value]
        case ast.Subscript():
            return [node.slice]
        case ast.Call():
            by_name = [keyword.value for keyword in node.keywords if keyword.arg not in (None, "out")]
            return [*node.args, *by_name]
    return []


def _receiver(context: Context, saving: SourceLocation, site: int) -> list[ast.expr]:
    """Return `x` for `x.exp()`, and nothing for `torch.exp(x)` or `self.layer(x)`."""
    function = getattr(saving.node, "func", None)
    if not isinstance(function, ast.Attribute) or context.program.imports(saving.code).is_from_torch(function):
        return []
    calls_a_module = any(frame.module for frame in context.trace.stack(site)[saving.depth + 1 :])
    return [] if calls_a_module else [function.value]


def _is_signed_number(node: ast.expr) -> bool:
    return isinstance(node, ast.UnaryOp) and isinstance(node.operand, ast.Constant)


def refers_to(operand: ast.expr, words: set[str]) -> bool:
    """Return whether an expression is one of the tensors that go by these words, or a view of one."""
    return _viewed(operand) in words - {""}


def words_for_tensor(context: Context, finding: Changed) -> set[str]:
    """Return the changed tensor's names, and the variables that stand for it or a view of it where it is saved."""
    words = {_last_word(name) for name in finding.own_names}
    caller = None
    for location in context.program.locations(finding.saved.site):
        if caller:
            words |= _parameters_given(caller, location, words)
        words = _with_views(location, words)
        caller = location
    return words - {""}


class _ViewAssignment(NamedTuple):
    """An assignment that gives a tensor, or a view of it, another word."""

    start: Position
    word: str


def _with_views(location: SourceLocation, words: set[str]) -> set[str]:
    """Add the words that a function's assignments, from top to bottom, give to the same memory."""
    views = _views_in(location.code)
    found = set()
    waiting = [_ViewAssignment(Position(0, 0), word) for word in sorted(words)]
    while waiting:
        start, word = heapq.heappop(waiting)
        if word and word not in found:
            found.add(word)
            for view in views.get((location.scope, word), ()):
                if view.start > start:
                    heapq.heappush(waiting, view)
    return found


@remembered
def _views_in(code: Code) -> dict[tuple[Scope, str], list[_ViewAssignment]]:
    """Return each function's assignments by the word of the tensor that they pass on."""
    found = defaultdict(list)
    for statement in code.statements:
        if isinstance(statement, ast.Assign):
            for target, value, _ in assignments(statement):
                view = _ViewAssignment(start_of(statement), variables.last_word(target))
                found[code.scope(statement), _viewed(value)].append(view)
    return found


def _last_word(name: str) -> str:
    try:
        return variables.last_word(ast.parse(name, mode="eval").body)
    except SyntaxError:  # a module path such as `net.0.weight`
        return name.rpartition(".")[2]


def _parameters_given(caller: SourceLocation, callee: SourceLocation, words: set[str]) -> set[str]:
    if not isinstance(caller.node, ast.Call) or not isinstance(callee.scope, Function):
        return set()
    parameters = [argument.arg for argument in callee.scope.args.args if argument.arg not in ("self", "ctx")]
    return {name for name, given in zip(parameters, caller.node.args, strict=False) if refers_to(given, words)}


def _viewed(node: ast.AST) -> str:
    """Return the word for the tensor that an expression is, or is a view of, and '' for a computation."""
    while True:
        word = variables.called(node) or getattr(node, "attr", "")
        member = node.func if isinstance(node, ast.Call) else node
        if isinstance(node, ast.Subscript) and not isinstance(getattr(node.slice, "value", None), str):
            node = node.value
        elif isinstance(node, ast.Call) and word in ("from_numpy", "as_tensor") and node.args:
            node = node.args[0]
        elif word in _VIEWS and isinstance(member, ast.Attribute):
            node = member.value
        elif isinstance(node, ast.Call) or word in _DESCRIPTIONS:
            return ""
        else:
            return variables.last_word(node)
