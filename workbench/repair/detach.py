"""Repairs that end a graph where it passes from one iteration to the next."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace

from workbench.repair import edits
from workbench.repair.context import Context
from workbench.repair.edits import Action, Repair, Splice
from workbench.repair.order import loop_statement
from workbench.repair.retain import without_retain_graph
from workbench.syntax import variables
from workbench.syntax.code import Spot
from workbench.syntax.stores import Store, find_store
from workbench.trace.records import Holder

Steps = tuple[tuple[str, str], ...]
_SEQUENCES = ("tuple", "list")


def _mapped(text: str, steps: Steps, template: str, depth: int = 0) -> str | None:
    """An expression that applies a template to each tensor in a value whose containers are those of `steps`."""
    if not steps:
        return template.format(text)
    part, kind = ("part", "item", "entry")[min(depth, 2)], steps[0][1]
    inner = _mapped(part, steps[1:], template, depth + 1)
    if inner is None or depth > 2:
        return None
    if kind == "dict":
        return (
            f"{{key: {inner} if hasattr({part}, 'detach') else {part} for key, {part} in {text}.items()}}"
            if len(steps) == 1
            else None
        )
    return {"tuple": f"tuple({inner} for {part} in {text})", "list": f"[{inner} for {part} in {text}]"}.get(kind)


def _with_effect(context: Context, repair: Repair) -> Repair:
    """Work out from the graph which parameters the cut leaves with less gradient, and which with none."""
    run, carry = context.run, context.fault.carry
    row = run.trace.backward(context.fault.time)
    assert carry is not None and row is not None
    cut = set(carry.crossings)
    # An edit at the store also cuts what the same two lines pass between them within one iteration.
    lines = {tuple(map(run.trace.site_of, edge)) for edge in cut} if repair.action == "detach_stored" else set()
    behind = set(run.edges.weights_below(old for _, old in cut))
    reached, stack = {int(row["root"])}, [int(row["root"])]
    while stack:
        node = stack.pop()
        fresh = [below for below in run.edges.inputs(node) if below not in reached and (node, below) not in cut]
        if lines:
            fresh = [below for below in fresh if (run.trace.site_of(node), run.trace.site_of(below)) not in lines]
        reached.update(fresh)
        stack += fresh
    lost = [weight for weight in behind if ~weight not in reached]
    if not any(node < 0 for node in reached):
        return replace(repair, splices=())  # nothing would be left to train
    repair = replace(
        repair, loses=tuple(sorted(run.weight_names(lost))), weakens=tuple(sorted(run.weight_names(list(behind))))
    )
    return without_retain_graph(context, repair)


def split_holder(holder: Holder) -> tuple[str, Steps]:
    """The name of the whole state, and the containers between that and one tensor."""
    end = len(holder.steps)
    while end and holder.steps[end - 1][1] in _SEQUENCES:
        end -= 1
    name = Holder(holder.root, holder.steps[:end]).name
    return re.sub(r"\.(\d+)\b", r"[\1]", name), holder.steps[end:]


def _state_edit(context: Context, action: Action, template: str) -> Iterator[Repair]:
    """Replace the state once its iteration's backward is over, in the innermost function that has a name for it."""
    fault = context.fault
    assert fault.carry is not None and fault.backward is not None
    reading = context.run.trace.stack(fault.carry.read.site)
    loop_depth = context.run.notes.loops[fault.carry.loop].depth
    for spot in reversed(context.program.spots(fault.backward.site)):
        same_call = context.run.trace.stack(fault.backward.site)[: spot.depth] == reading[: spot.depth]
        names = [_name_in(spot, holders, spot.depth == loop_depth) for holders in fault.carry.holders]
        if spot.depth >= loop_depth and same_call and names and all(names):
            lines = [f"{name} = {_mapped(name, steps, template)}" for name, steps in dict(filter(None, names)).items()]
            splice = at_end_of_turn(spot, lines)
            imports = context.torch(spot.code) if "torch" in template else []
            yield _with_effect(context, Repair(action, _split_subject(names), (splice, *imports)))
            return
    if action == "detach_state":
        yield from _at_the_store(context, action)


def _split_subject(names: list[tuple[str, Steps] | None]) -> str:
    return ", ".join(dict.fromkeys(name[0] for name in names if name))


def _name_in(spot: Spot, holders: tuple[Holder, ...], has_loop: bool) -> tuple[str, Steps] | None:
    """A name that this frame can assign to, so that the next iteration sees it."""
    mentioned = variables.reads(spot.scope) | variables.binds(spot.scope)
    declared = {
        name for part in ast.walk(spot.scope) if isinstance(part, (ast.Global, ast.Nonlocal)) for name in part.names
    }
    usable = []
    for holder in holders:
        name, steps = split_holder(holder)
        is_global = holder.depth == -1 and (
            isinstance(spot.scope, ast.Module) or holder.root not in variables.binds(spot.scope) - declared
        )
        if (holder.depth == spot.depth or is_global) and holder.root in mentioned and len(steps) <= 2:
            rebinds = name == holder.root
            in_loop = any(holder.root in variables.binds(loop) for loop in spot.code.loops(spot.statement))
            if not rebinds or holder.root in declared or (has_loop and in_loop):
                usable.append((name, steps))
    # Of two names for one tensor, as after `prev = out`, the one that matters is read before it is assigned.
    loops = spot.code.loops(spot.statement)
    return min(usable, key=lambda found: not (loops and _is_read_first(loops[-1], found[0])), default=None)


def _is_read_first(loop: ast.stmt, name: str) -> bool:
    for statement in ast.walk(loop):
        if isinstance(statement, ast.Assign) and name in variables.binds(statement):
            uses = (part for part in ast.walk(loop) if isinstance(part, ast.Name) and part.id == name)
            return any(isinstance(use.ctx, ast.Load) and use.lineno <= (statement.end_lineno or 0) for use in uses)
    return True


def at_end_of_turn(spot: Spot, lines: list[str]) -> Splice:
    statement = spot.statement
    while isinstance(parent := spot.code.parent[statement], (ast.With, ast.Try)):
        statement = parent
    block = spot.code.block(statement)
    leaves = isinstance(block[-1], (ast.Return, ast.Continue, ast.Break))
    return edits.before(spot.code, block[-1], lines) if leaves else edits.after(spot.code, block[-1], lines)


def detach_state(context: Context) -> Iterator[Repair]:
    yield from _state_edit(context, "detach_state", "{}.detach()")


def restart_state(context: Context) -> Iterator[Repair]:
    yield from _state_edit(context, "restart_state", "torch.zeros_like({})")


def detach_stored(context: Context) -> Iterator[Repair]:
    yield from _at_the_store(context, "detach_stored")


def detach_constant(context: Context) -> Iterator[Repair]:
    yield from _at_the_store(context, "detach_constant")


def _at_the_store(context: Context, action: Action) -> Iterator[Repair]:
    carry = context.fault.carry
    assert carry is not None
    producers = list(dict.fromkeys(old for _, old in carry.crossings))
    sites = [context.run.trace.site_of(producer) for producer in producers]
    splices: list[Splice] = []
    for holders, site in zip(carry.holders, sites, strict=False):
        store = find_store(context.program, holders, site)
        found = (
            _detached(context, store, site)
            if store
            else _at_the_making(context, site)
            if action == "detach_constant"
            else []
        )
        if not found or (action == "detach_state" and store and _is_used_afterwards(store)):
            return
        splices += found
    if splices:
        yield _with_effect(context, Repair(action, carry.name, tuple(dict.fromkeys(splices))))


def _is_used_afterwards(store: Store) -> bool:
    """Detaching `h = cell(x, h)` right there would also cut it off from its own iteration's loss."""
    code, word = store.code, variables.key(store.storing.target)
    later = [s for s in code.in_scope(code.scope(store.statement)) if s.lineno > store.statement.lineno]
    return bool(code.loops(store.statement)) or any(word in variables.keys_in(statement) for statement in later)


def _at_the_making(context: Context, site: int) -> list[Splice]:
    spot = context.spot(site)
    is_value = spot and isinstance(spot.statement, ast.Assign) and spot.statement.value is spot.node
    return edits.followed_by(spot.code, spot.node, ".detach()") if spot and is_value else []


def _detached(context: Context, store: Store, made_at: int) -> list[Splice]:
    """Detach the part of a stored value that holds the graph."""
    value, steps, code = store.storing.value, store.rest, store.code
    unpacks = isinstance(store.statement, ast.Assign) and isinstance(store.statement.targets[0], (ast.Tuple, ast.List))
    if unpacks and getattr(store.statement, "value", None) is value:  # one of several results: replace it right after
        name = code.text(store.storing.target)
        mapped = _mapped(name, steps, "{}.detach()")
        return [edits.after(code, store.statement, [f"{name} = {mapped}"])] if mapped else []
    while steps and (part := _part(value, steps[0][0])):
        value, steps = part, steps[1:]
    if not steps:
        return edits.followed_by(code, value, ".detach()")
    if store.distance >= 2 and (splices := _at_the_caller(context, store, made_at)):
        return splices
    if len(steps) == 1 and steps[0][1] == "tuple":
        return (
            [
                edits.swap(
                    code,
                    value,
                    f"tuple(part.detach() if hasattr(part, 'detach') else part for part in {code.text(value)})",
                )
            ]
            if isinstance(value, ast.Name)
            else []
        )
    mapped = _mapped(code.text(value), steps, "{}.detach()") if edits.is_atom(code, value) else None
    return [edits.swap(code, value, mapped)] if mapped else []


def _part(value: ast.expr, step: str) -> ast.expr | None:
    """The element of a literal or the argument of a constructor that a step leads to."""
    if isinstance(value, ast.Dict):
        return next(
            (
                part
                for key, part in zip(value.keys, value.values, strict=True)
                if key and f"[{ast.unparse(key)}]" == step
            ),
            None,
        )
    if named := variables.keyword(value, step.strip(".[]'")):
        return named.value
    if isinstance(value, ast.Call) and step.startswith("."):  # a field that is filled from its namesake
        return next((argument for argument in value.args if variables.key(argument) == step[1:]), None)
    is_record = isinstance(value, ast.Call) and variables.called(value)[:1].isupper()
    parts = getattr(value, "elts", None) or (value.args if is_record else [])  # type: ignore[attr-defined]
    index = int(step[1:-1]) if re.fullmatch(r"\[\d+\]", step) else len(parts)
    return parts[index] if index < len(parts) and not any(isinstance(part, ast.Starred) for part in parts) else None


def _at_the_caller(context: Context, store: Store, made_at: int) -> list[Splice]:
    """For `buffer.push(state, ...)`, where the method packs its arguments: detach the argument."""
    scope = store.code.scope(store.statement)
    for spot in reversed(context.program.spots(made_at)):
        made = variables.binds(spot.statement)
        for call in variables.calls(spot.scope, getattr(scope, "name", "")):
            given = [argument for argument in call.args if isinstance(argument, ast.Name) and argument.id in made]
            if given:
                return [splice for argument in given for splice in edits.followed_by(spot.code, argument, ".detach()")]
    return []


def detach_logged(context: Context) -> Iterator[Repair]:
    growth = context.fault.growth
    assert growth is not None
    if growth.store is None:
        return
    splices = _detached(context, growth.store, growth.made.site)
    if splices:
        yield Repair("detach_logged", context.subject, tuple(splices))


def no_grad_loop(context: Context) -> Iterator[Repair]:
    growth = context.fault.growth
    assert growth is not None
    if not growth.loop_has_backward and (found := loop_statement(context, growth.loop)):
        code, loop, _ = found
        yield Repair("no_grad_loop", "", (edits.under(code, [loop], "with torch.no_grad():"), *context.torch(code)))
