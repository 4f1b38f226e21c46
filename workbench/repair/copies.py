"""Repairs that give backward a copy of its own, and leave the write and everyone who reads its result as they are."""

import ast
import re
from collections.abc import Iterator

from workbench.repair import edits
from workbench.repair.context import Context
from workbench.repair.edits import Repair, Splice
from workbench.syntax import variables
from workbench.syntax.code import Code, Function, Spot
from workbench.trace.records import Conflict

_MOST_PLACES = 6
_RIGHT_SLOTS = {"other", "mat2", "vec", "tensor", "exponent", "batch2"}
_NO_TENSOR = (ast.Constant, ast.Lambda, ast.JoinedStr, ast.Starred, ast.ListComp, ast.GeneratorExp, ast.Dict, ast.Slice)
_NAMESPACES = {"torch", "nn", "F", "functional", "self", "super"}
_DESCRIPTIONS = {"shape", "size", "dim", "device", "dtype", "len", "numel", "item", "ndim"}
_VIEWS = {"T", "mT", "t", "view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute", "expand",
          "expand_as", "detach", "to", "float", "long", "contiguous", "data", "narrow", "select", "unbind", "chunk",
          "split", "from_numpy", "as_tensor"}  # fmt: skip
_COPY_HOOKS = "with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):"


def clone_at_save(context: Context) -> Iterator[Repair]:
    places = context.saving_spots()
    splices: list[Splice] = []
    for spot, positions in places[:_MOST_PLACES]:
        conflicts = {
            context.fault.conflicts[position].slot: context.fault.conflicts[position] for position in positions
        }
        found = [spot and _saved_expressions(context, spot, conflict) for conflict in conflicts.values()]
        if not all(found):
            return
        for code, node in dict.fromkeys(place for places in found for place in places or ()):
            splices += edits.followed_by(code, node, ".clone()")
    if len(places) <= _MOST_PLACES:
        yield Repair("clone", context.subject, tuple(splices))


def _saved_expressions(context: Context, spot: Spot, conflict: Conflict) -> list[tuple[Code, ast.expr]]:
    node = spot.node
    if conflict.slot.startswith("ctx."):
        return [(code, value) for code, _, value in _ctx_assignments(context, spot, conflict)]
    if conflict.slot == "result":
        is_value = isinstance(node, (ast.Call, ast.BinOp)) and not variables.called(node).endswith("_")
        return [(spot.code, node)] if is_value and _is_last_node(context, conflict) and _is_single(spot) else []
    related = _related_words(context, spot)
    operands = _operands(node)
    named = [operand for operand in operands if _refers_to(operand, related)]
    if named:
        return [(spot.code, operand) for operand in named]
    if conflict.slot == "tensors":
        return _custom_saves(context, spot, conflict)
    if context.fault.is_weight or conflict.route == "checkpoint":
        return []
    if isinstance(node, (ast.BinOp, ast.AugAssign)):
        left, right = (node.left, node.right) if isinstance(node, ast.BinOp) else (None, node.value)
        chosen = right if conflict.slot in _RIGHT_SLOTS or isinstance(left, ast.Constant) else left
        return [(spot.code, chosen)] if chosen and not isinstance(chosen, _NO_TENSOR) else []
    takes_input = not _written_inside(context, conflict) and not _is_buffer(context)
    return [(spot.code, operands[0])] if len(operands) == 1 and takes_input else []


def _written_inside(context: Context, conflict: Conflict) -> bool:
    """Whether the write happened within the same call as the save, out of reach of the caller's arguments."""
    trace = context.run.trace
    return trace.frame_at(context.fault.writes[0].site) == trace.frame_at(trace.site_of(conflict.node))


def _is_buffer(context: Context) -> bool:
    return bool(re.search(r"\.(running_\w+|weight\w*|bias)$", context.subject))


def _is_last_node(context: Context, conflict: Conflict) -> bool:
    """Whether the saved result is what the user's expression evaluates to, and not a step on the way inside a library."""
    trace = context.run.trace
    site = trace.site_of(conflict.node)
    if _written_inside(context, conflict):
        return False
    depth = max(depth for depth, frame in enumerate(trace.stack(site)) if frame.user)
    later = [user for user in context.run.edges.consumers(conflict.node) if user < context.fault.writes[0].time]
    inside = (user for user in later if trace.stack(trace.site_of(user))[: depth + 1] == trace.stack(site)[: depth + 1])
    return all(
        re.match("View|Unsafe|Reshape|Squeeze|Unsqueeze|Transpose|Permute", trace.operation_of(user)) for user in inside
    )


def _is_single(spot: Spot) -> bool:
    parent = spot.code.parent[spot.node]
    return not (isinstance(parent, ast.Assign) and isinstance(parent.targets[0], (ast.Tuple, ast.List)))


def _operands(node: ast.AST) -> list[ast.expr]:
    found: list[ast.expr] = []
    if isinstance(node, ast.BinOp):
        found = [node.left, node.right]
    elif isinstance(node, ast.AugAssign):
        found = [node.value]
    elif isinstance(node, ast.Subscript):
        found = [node.slice]
    elif isinstance(node, ast.Call):
        found = [*node.args, *(keyword.value for keyword in node.keywords if keyword.arg not in (None, "out"))]
        if isinstance(node.func, ast.Attribute) and variables.key(node.func.value) not in _NAMESPACES:
            is_method = not isinstance(node.func.value, (ast.Name, ast.Attribute)) or not node.args
            found = [node.func.value, *found] if is_method or variables.root(node.func) not in _NAMESPACES else found
    flat = [part for item in found for part in (item.elts if isinstance(item, (ast.Tuple, ast.List)) else [item])]
    return [
        part
        for part in flat
        if not isinstance(part, _NO_TENSOR) and not isinstance(getattr(part, "operand", None), ast.Constant)
    ]


def _viewed(node: ast.AST) -> str:
    """The word for the tensor that an expression is, or is a view of; '' for a computation."""
    while True:
        word = variables.called(node) or getattr(node, "attr", "")
        if isinstance(node, ast.Subscript) and not isinstance(getattr(node.slice, "value", None), str):
            node = node.value
        elif isinstance(node, ast.Call) and word in ("from_numpy", "as_tensor") and node.args:
            node = node.args[0]
        elif word in _VIEWS and isinstance(inner := node.func if isinstance(node, ast.Call) else node, ast.Attribute):
            node = inner.value
        else:
            return "" if isinstance(node, ast.Call) or word in _DESCRIPTIONS else variables.key(node)


def _refers_to(operand: ast.expr, words: set[str]) -> bool:
    return bool(_viewed(operand)) and _viewed(operand) in words


def _related_words(context: Context, spot: Spot) -> set[str]:
    """The tensor's names, and the variables that stand for it or a view of it where it is saved."""
    words = set()
    for name in context.fault.names:
        try:
            words.add(variables.key(ast.parse(name, mode="eval").body))
        except SyntaxError:  # a module path such as `net.0.weight`
            words.add(name.rpartition(".")[2])
    spots = context.program.spots(context.run.trace.site_of(context.fault.conflicts[0].node))
    for caller, callee in zip([None, *spots], spots, strict=False):
        if caller and isinstance(caller.node, ast.Call) and isinstance(callee.scope, Function):
            parameters = [arg.arg for arg in callee.scope.args.args if arg.arg not in ("self", "ctx")]
            words |= {
                name for name, given in zip(parameters, caller.node.args, strict=False) if _refers_to(given, words)
            }
        for statement in callee.code.in_scope(callee.scope):
            if isinstance(statement, ast.Assign):
                words |= {variables.key(s.target) for s in variables.storings(statement) if _refers_to(s.value, words)}
    return words - {""}


def _forward_of(context: Context, conflict: Conflict) -> Iterator[tuple[Code, Function]]:
    name = context.run.trace.operation_of(conflict.node).removesuffix("Backward")
    for code in context.program.codes():
        for node in code.nodes:
            if isinstance(node, ast.ClassDef) and node.name == name:
                yield from ((code, method) for method in node.body if isinstance(method, Function))
                return


def _custom_saves(context: Context, spot: Spot, conflict: Conflict) -> list[tuple[Code, ast.expr]]:
    """A custom function's result is cloned at the call. What else it saves is cloned where it saves it."""
    for code, method in _forward_of(context, conflict):
        returned = {ast.unparse(part.value) for part in ast.walk(method) if isinstance(part, ast.Return) and part.value}
        for call in variables.calls(method, "save_for_backward"):
            named = [arg for arg in call.args if _refers_to(arg, _related_words(context, spot))]
            if context.fault.cause == "backward":
                return []
            if not named and returned & set(map(ast.unparse, call.args)) and context.fault.cause == "forward":
                return [(spot.code, spot.node)]
            return [(code, arg) for arg in named or call.args if not isinstance(arg, _NO_TENSOR)]
    is_compiled = context.run.trace.operation_of(conflict.node).startswith("CompiledFunction")
    return [(spot.code, spot.node)] if is_compiled and context.fault.cause == "forward" and _is_single(spot) else []


def _ctx_assignments(context: Context, spot: Spot, conflict: Conflict) -> list[tuple[Code, ast.stmt, ast.expr]]:
    return [
        (code, statement, storing.value)
        for code, method in _forward_of(context, conflict)
        for statement in code.in_scope(method)
        for storing in variables.storings(statement)
        if isinstance(storing.target, ast.Attribute) and storing.target.attr == conflict.slot.removeprefix("ctx.")
        if not isinstance(storing.value, (ast.Tuple, ast.List))
    ]


def save_for_backward(context: Context) -> Iterator[Repair]:
    """A copy through `save_for_backward`, so that PyTorch checks it from then on."""
    conflict, spot = context.fault.conflicts[0], context.saving_spots()[0][0]
    found = _ctx_assignments(context, spot, conflict) if spot and conflict.route == "ctx" else []
    methods = list(_forward_of(context, conflict))
    if len(found) != 1 or any(variables.calls(method, "save_for_backward") for _, method in methods):
        return
    code, statement, value = found[0]
    if not isinstance(statement, ast.Assign) or not isinstance(target := statement.targets[0], ast.Attribute):
        return
    uses = [
        part
        for _, method in methods
        for part in ast.walk(method)
        if isinstance(part, ast.Attribute) and part.attr == target.attr and isinstance(part.ctx, ast.Load)
    ]
    if all(getattr(code.scope(use), "name", "") == "backward" for use in uses) and edits.is_atom(code, value):
        saving = edits.swap(code, statement, f"{code.text(target.value)}.save_for_backward({code.text(value)}.clone())")
        reading = (edits.swap(code, use, f"{code.text(use.value)}.saved_tensors[0]") for use in uses)
        yield Repair("save_for_backward", context.subject, (saving, *reading))


def copy_array(context: Context) -> Iterator[Repair]:
    """Copy where the memory comes to be shared: on the way to NumPy, or on the way from it."""
    conflict = context.fault.conflicts[0]
    if conflict.route != "numpy":
        return
    if (spot := context.spot(conflict.exposed)) and variables.called(spot.node) == "numpy":
        if _is_scratch(context, spot):
            yield Repair("copy_array", context.subject, tuple(edits.followed_by(spot.code, spot.node, ".copy()")))
        return
    for saving in reversed(context.program.spots(context.run.trace.site_of(conflict.node))):
        words = _related_words(context, saving)
        shared = [
            call
            for call in variables.calls(saving.scope, "from_numpy", "as_tensor")
            if _refers_to(call, words)
            or (saving.code.parent[call] is (made := saving.code.statement(call)) and variables.binds(made) & words)
        ]
        if shared and conflict.exposed < 0:
            splices = (splice for call in shared for splice in edits.followed_by(saving.code, call, ".clone()"))
            yield Repair("copy_array", context.subject, tuple(splices))
            return


def _is_scratch(context: Context, spot: Spot) -> bool:
    """Whether the array is taken after the save. One taken earlier may be the very way in which the tensor is filled."""
    written = context.spot(context.fault.writes[0].site)
    saving = context.run.trace.site_of(context.fault.conflicts[0].node)
    met = context.meeting(saving, context.fault.conflicts[0].exposed)
    return bool(written and met and met[1].lineno < met[2].lineno and not context.fault.is_weight)


def keep_copies(context: Context) -> Iterator[Repair]:
    """The last resort, which needs to know only the statement: have it save copies of everything."""
    places = context.saving_spots()
    if context.fault.conflicts[0].route in ("ctx", "checkpoint", "hooks") or context.fault.cause == "backward":
        return
    operations = {context.run.trace.word(word) for word in set(context.run.trace.nodes["operation"].tolist())}
    statements = dict.fromkeys((spot.code, spot.statement) for spot, _ in places if spot)
    # RReLU fills its noise after saving it, so a copy would be empty.
    if (
        all(spot for spot, _ in places)
        and len(statements) <= _MOST_PLACES
        and not any("Rrelu" in op for op in operations)
    ):
        splices = [edits.under(code, [statement], _COPY_HOOKS) for code, statement in statements]
        imports = (splice for code, _ in statements for splice in context.torch(code))
        yield Repair("keep_copies", context.subject, tuple(splices)).plus(imports)
