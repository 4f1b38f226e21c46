"""Repairs that end a graph at the line that keeps a value for later."""

import ast
import re
from collections.abc import Iterator

from workbench.repair import splices
from workbench.repair.carried import mapped_over, with_effect
from workbench.repair.context import Context
from workbench.repair.edits import Action, Repair, Splice
from workbench.syntax import variables
from workbench.syntax.stores import Store, find_store


def detach_stored(context: Context) -> Iterator[Repair]:
    yield from at_the_store(context, "detach_stored")


def detach_constant(context: Context) -> Iterator[Repair]:
    yield from at_the_store(context, "detach_constant")


def at_the_store(context: Context, action: Action) -> Iterator[Repair]:
    carry = context.fault.carry
    assert carry is not None
    producers = list(dict.fromkeys(old for _, old in carry.crossings))
    sites = [context.run.trace.site_of(producer) for producer in producers]
    changes: list[Splice] = []
    for holders, site in zip(carry.holders, sites, strict=False):
        store = find_store(context.program, holders, site)
        if store:
            found = _detached(context, store, site)
        elif action == "detach_constant":
            found = _at_the_making(context, site)
        else:
            return
        if not found or (action == "detach_state" and store and _is_used_afterwards(store)):
            return
        changes += found
    if changes:
        yield with_effect(context, Repair(action, carry.name, tuple(dict.fromkeys(changes))))


def _is_used_afterwards(store: Store) -> bool:
    """Detaching `h = cell(x, h)` right there would also cut it off from its own iteration's loss."""
    code, word = store.code, variables.key(store.storing.target)
    later = [s for s in code.in_scope(code.scope(store.statement)) if s.lineno > store.statement.lineno]
    return bool(code.loops(store.statement)) or any(word in variables.keys_in(statement) for statement in later)


def _at_the_making(context: Context, site: int) -> list[Splice]:
    spot = context.spot(site)
    is_value = spot and isinstance(spot.statement, ast.Assign) and spot.statement.value is spot.node
    return splices.followed_by(spot.code, spot.node, ".detach()") if spot and is_value else []


def _detached(context: Context, store: Store, made_at: int) -> list[Splice]:
    """Detach the part of a stored value that holds the graph."""
    value, steps, code = store.storing.value, store.rest, store.code
    unpacks = isinstance(store.statement, ast.Assign) and isinstance(store.statement.targets[0], (ast.Tuple, ast.List))
    if unpacks and getattr(store.statement, "value", None) is value:  # one of several results: replace it right after
        name = code.text(store.storing.target)
        mapped = mapped_over(name, steps, "{}.detach()")
        return [splices.after(code, store.statement, [f"{name} = {mapped}"])] if mapped else []
    while steps and (part := _part(value, steps[0][0])):
        value, steps = part, steps[1:]
    if not steps:
        return splices.followed_by(code, value, ".detach()")
    if store.distance >= 2 and (changes := _at_the_caller(context, store, made_at)):
        return changes
    if len(steps) == 1 and steps[0][1] == "tuple":
        each = f"tuple(part.detach() if hasattr(part, 'detach') else part for part in {code.text(value)})"
        return [splices.swap(code, value, each)] if isinstance(value, ast.Name) else []
    mapped = mapped_over(code.text(value), steps, "{}.detach()") if splices.is_atom(code, value) else None
    return [splices.swap(code, value, mapped)] if mapped else []


def _part(value: ast.expr, step: str) -> ast.expr | None:
    """The element of a literal or the argument of a constructor that a step leads to."""
    if isinstance(value, ast.Dict):
        entries = zip(value.keys, value.values, strict=True)
        return next((part for key, part in entries if key and f"[{ast.unparse(key)}]" == step), None)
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
                return [
                    splice for argument in given for splice in splices.followed_by(spot.code, argument, ".detach()")
                ]
    return []


def detach_logged(context: Context) -> Iterator[Repair]:
    growth = context.fault.growth
    assert growth is not None
    if growth.store is None:
        return
    changes = _detached(context, growth.store, growth.made.site)
    if changes:
        yield Repair("detach_logged", context.subject, tuple(changes))


def no_grad_loop(context: Context) -> Iterator[Repair]:
    growth = context.fault.growth
    assert growth is not None
    if not growth.loop_has_backward and (found := context.loop_statement(growth.loop)):
        code, loop, _ = found
        yield Repair("no_grad_loop", "", (splices.under(code, [loop], "with torch.no_grad():"), *context.torch(code)))
