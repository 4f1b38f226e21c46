"""Repairs that turn a write into an operation that makes a new tensor."""

import ast
import re
from collections.abc import Iterator

from workbench.diagnose.fault import Event
from workbench.repair import splices
from workbench.repair.context import Context
from workbench.repair.edits import Action, Repair
from workbench.syntax import variables
from workbench.syntax.code import Code, Function, Spot, end_of, start_of
from workbench.trace.tables import Wrote

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.Mod: "%", ast.FloorDiv: "//",
              ast.BitAnd: "&", ast.BitOr: "|"}  # fmt: skip
_HAS_PLAIN_FORM = re.compile(
    r"(add|sub|mul|div|pow|neg|abs|exp|log|sqrt|tanh|sigmoid|relu|clamp(_m..)?|clip|masked_fill|masked_scatter|scatter|"
    r"scatter_add|index_(add|fill|copy|put)|(un)?squeeze|transpose|t|lerp|addc(mul|div)|addmm|tri[lu]|nan_to_num|cumsum)_"
)
_SHARES_MEMORY = {"view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute", "t", "detach",
                  "contiguous", "to", "float", "cpu", "cuda", "expand", "narrow", "unbind", "chunk", "split"}  # fmt: skip


def without_inplace_flag(context: Context) -> Iterator[Repair]:
    """`inplace=True`, at the call itself or where the module was built."""
    write = context.fault.writes[0]
    spot = context.spot(write.site)
    if spot is None or not isinstance(spot.node, ast.Call) or isinstance(spot.code.parent[spot.node], ast.Expr):
        return
    if flag := _inplace_flag(spot.node, ""):
        found = [(spot.code, spot.node, flag)]
    else:
        inner = context.run.trace.stack(write.site)[spot.depth + 1 :]
        modules = [frame.module for frame in inner if frame.module]
        found = _constructors(context, spot, modules[-1]) if modules else []
    if found and _result_replaces_input(context, spot):
        yield Repair("out_of_place", context.subject, tuple(splices.without_argument(*place) for place in found))


def _inplace_flag(call: ast.Call, module: str) -> ast.AST | None:
    if flag := variables.keyword(call, "inplace"):
        return None if isinstance(flag.value, ast.Constant) and not flag.value.value else flag
    return call.args[-1] if module and call.args and variables.is_true(call.args[-1]) else None


def _constructors(context: Context, spot: Spot, module: str) -> list[tuple[Code, ast.Call, ast.AST]]:
    for code in (spot.code, *context.program.codes()):
        built = [
            (code, call, flag) for call in variables.calls(code.tree, module) if (flag := _inplace_flag(call, module))
        ]
        named = [
            place
            for place in built
            if any(
                variables.key(s.target) == variables.called(spot.node)
                for s in variables.storings(code.statement(place[1]))
            )
        ]
        if built:
            return named or built
    return []


def _result_replaces_input(context: Context, spot: Spot) -> bool:
    """In `y = relu(x)`, a later use of `x` sees the result only as long as the call is in place."""
    argument = spot.node.args[0] if spot.node.args else None
    if not isinstance(argument, ast.Name) or argument.id in variables.binds(spot.statement) or context.fault.refusal:
        return True
    return not _is_read_later(spot, argument.id)


def out_of_place(context: Context) -> Iterator[Repair]:
    write = context.fault.writes[0]
    spot = context.spot(write.site)
    if spot is None or write.flags & Wrote.UNVERSIONED:
        return
    statement, code = spot.statement, spot.code
    target = variables.written(statement if isinstance(statement, ast.AugAssign) else spot.node)
    value = _plain_value(spot)
    if target is None or value is None or not _same_tensor(context, spot, target, write):
        return
    action: Action = "own_copy" if _is_argument(spot, target) else "out_of_place"
    name = code.text(target)
    if _is_hook_output(context, spot, target, write):
        yield Repair("out_of_place", name, (splices.swap(code, statement, f"return {value}"),))
    elif isinstance(statement, (ast.AugAssign, ast.Expr)) and getattr(statement, "value", None) is not None:
        stands_alone = isinstance(statement, ast.AugAssign) or statement.value is spot.node
        if stands_alone and _new_value_is_used(spot, target):
            yield Repair(action, name, (splices.swap(code, statement, f"{name} = {value}"),))
    elif isinstance(statement, ast.Return) or name in variables.binds(statement) or not _is_read_later(spot, name):
        yield Repair(action, name, (splices.swap(code, spot.node, value),))


def _plain_value(spot: Spot) -> str | None:
    code, statement, node = spot.code, spot.statement, spot.node
    if isinstance(statement, ast.AugAssign) and type(statement.op) in _OPERATORS:
        value = code.text(statement.value)
        binds_tighter = isinstance(getattr(statement.value, "op", None), (ast.Mult, ast.Div, ast.Pow, ast.MatMult))
        bare = splices.is_atom(code, statement.value) or isinstance(statement.value, ast.Constant)
        bare |= binds_tighter and isinstance(statement.op, (ast.Add, ast.Sub)) and "\n" not in value
        return f"{code.text(statement.target)} {_OPERATORS[type(statement.op)]} {value if bare else f'({value})'}"
    if (
        isinstance(node, ast.Call)
        and isinstance(node.func, ast.Attribute)
        and _HAS_PLAIN_FORM.fullmatch(node.func.attr)
    ):
        text, method = code.text(node), code.text(node.func)
        return method[:-1] + text[len(method) :] if text.startswith(method) else None
    return None


def _same_tensor(context: Context, spot: Spot, target: ast.expr, write: Event) -> bool:
    """Whether giving the target a new tensor leaves nobody behind who counts on seeing the write."""
    is_part = write.flags & Wrote.VIEW and not _is_fresh_variable(spot, target) and not _is_argument(spot, target)
    if context.fault.is_weight or is_part:
        return False
    if not isinstance(target, ast.Name):
        return isinstance(target, (ast.Subscript, ast.Attribute)) and bool(write.flags & Wrote.TRACKED)
    loops = [loop for loop in spot.code.loops(spot.statement) if isinstance(loop, ast.For)]
    if any(target.id in variables.binds(loop.target) for loop in loops):
        return False
    if _is_argument(spot, target):
        return bool(write.flags & Wrote.TRACKED)
    aliases = set(dict(context.run.notes.aliases).get(write.site, ())) - {target.id}
    if any(_is_read_later(spot, alias) for alias in aliases):
        return False
    return _is_fresh_variable(spot, target) or (
        isinstance(spot.scope, ast.Module) and not aliases and not _bindings(spot, target)
    )


def _bindings(spot: Spot, target: ast.expr) -> list[ast.expr]:
    statements = [s for s in spot.code.in_scope(spot.scope) if isinstance(s, (ast.Assign, ast.AnnAssign))]
    statements = [s for s in statements if start_of(s) < start_of(spot.statement)]
    storings = (storing for statement in statements for storing in variables.storings(statement))
    return [storing.value for storing in storings if ast.unparse(storing.target) == ast.unparse(target)]


def _is_fresh_variable(spot: Spot, target: ast.expr) -> bool:
    """Whether the variable was last given the result of a computation, rather than part of some other tensor."""
    values = _bindings(spot, target) if isinstance(target, ast.Name) else []
    value = values[-1] if values else None
    if isinstance(value, ast.Attribute) and value.attr == "saved_tensors":
        return True
    while isinstance(value, (ast.Attribute, ast.Subscript)) or (value and variables.called(value) in _SHARES_MEMORY):
        value = value.func if isinstance(value, ast.Call) else value.value  # type: ignore[attr-defined]
    return isinstance(value, (ast.Call, ast.BinOp, ast.UnaryOp))


def _is_argument(spot: Spot, target: ast.expr) -> bool:
    if not isinstance(spot.scope, Function) or not isinstance(target, ast.Name) or _bindings(spot, target):
        return False
    return any(isinstance(part, ast.arg) and part.arg == target.id for part in ast.walk(spot.scope.args))


def _is_read_later(spot: Spot, name: str) -> bool:
    loops = spot.code.loops(spot.statement)
    later = [
        part
        for part in ast.walk(spot.scope)
        if isinstance(part, ast.Name) and part.id == name and isinstance(part.ctx, ast.Load)
        if start_of(part) >= end_of(spot.statement)
    ]
    return bool(later) or bool(loops and name in variables.reads(loops[-1]) and name not in variables.binds(loops[-1]))


def _new_value_is_used(spot: Spot, target: ast.expr) -> bool:
    if not isinstance(target, ast.Name) or isinstance(spot.scope, ast.Module):
        return True
    return _is_read_later(spot, target.id) and (bool(_bindings(spot, target)) or _is_argument(spot, target))


def _is_hook_output(context: Context, spot: Spot, target: ast.expr, write: Event) -> bool:
    """A forward hook hands on a new output by returning it."""
    scope, stack = spot.scope, context.run.trace.stack(write.site)
    if (
        not isinstance(scope, Function)
        or scope.body[-1] is not spot.statement
        or isinstance(spot.statement, ast.Return)
    ):
        return False
    called_by_module = spot.depth > 0 and stack[spot.depth - 1].function.startswith("Module._call_impl")
    names = [argument.arg for argument in scope.args.args]
    return called_by_module and scope.name != "forward" and len(names) >= 3 and names[-1] == ast.unparse(target)


def clone_before_write(context: Context) -> Iterator[Repair]:
    """For a tensor that may not be written to: write to a copy, unless the write is meant for what it is a view of."""
    spot = context.spot(context.fault.writes[0].site)
    if spot is None:
        return
    statement, code = spot.statement, spot.code
    target = variables.written(spot.node)
    if isinstance(statement, ast.AugAssign) and isinstance(statement.target, ast.Subscript):
        target = statement.target.value
    if not isinstance(target, ast.Name):
        return
    loops = [
        loop
        for loop in code.loops(statement)
        if isinstance(loop, ast.For) and target.id in variables.binds(loop.target)
    ]
    sources = [*_bindings(spot, target)[-1:], *(loop.iter for loop in loops)]
    bases = {name for source in sources for name in variables.reads(source)} & {*context.fault.names} - {target.id}
    value_is_used = (
        spot.node is not statement
        and not isinstance(code.parent[spot.node], ast.Expr)
        and isinstance(spot.node, ast.Call)
    )
    if (value_is_used or _is_read_later(spot, target.id)) and not any(_is_read_later(spot, base) for base in bases):
        yield Repair(
            "clone_view", target.id, (splices.before(code, statement, [f"{target.id} = {target.id}.clone()"]),)
        )
