"""Which attributes of `ctx` a custom function's backward takes values from, read from its source."""

import ast
import inspect
import textwrap
from functools import lru_cache
from types import CodeType

_DESCRIPTIONS = {"shape", "size", "ndim", "dim", "numel", "dtype", "device", "is_cuda", "requires_grad"}
_DESCRIPTIONS |= {"new_zeros", "new_ones", "new_empty", "new_full"}
_TAKE_ONLY_FORM = ("_like", "_as")


def attributes_read(function_class: object) -> frozenset[str]:
    backward = getattr(function_class, "backward", None)
    code = getattr(backward and inspect.unwrap(backward), "__code__", None)
    return _attributes_read(code) if code else frozenset()


@lru_cache(maxsize=256)
def _attributes_read(code: CodeType) -> frozenset[str]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return frozenset(code.co_names)
    parents = {child: parent for parent in ast.walk(tree) for child in ast.iter_child_nodes(parent)}

    def is_read(use: ast.AST) -> bool:
        parent = parents[use]
        if isinstance(use, ast.Attribute) and isinstance(parent, ast.Assign) and len(parent.targets) == 1:
            if not isinstance(target := parent.targets[0], ast.Name):
                return True
            return any(is_read(name) for name in parents if getattr(name, "id", "") == target.id and name is not target)
        if isinstance(parent, ast.Call) and parent.args[:1] == [use]:
            return not getattr(parent.func, "attr", "").endswith(_TAKE_ONLY_FORM)
        return not (isinstance(parent, ast.Attribute) and parent.attr in _DESCRIPTIONS)

    uses = [use for use in parents if isinstance(use, ast.Attribute)]
    only_described = {use.attr for use in uses} - {use.attr for use in uses if is_read(use)}
    return frozenset(code.co_names) - only_described
