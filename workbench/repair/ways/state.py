"""Repairs that replace a hidden state once its iteration's backward is over."""

import ast
from collections.abc import Iterator

from workbench.repair import splices
from workbench.repair.carried import Steps, mapped_over, split_holder, with_effect
from workbench.repair.context import Context
from workbench.repair.edits import Action, Repair
from workbench.repair.ways.detach import at_the_store
from workbench.syntax import variables
from workbench.syntax.code import Spot
from workbench.trace.records import Holder


def detach_state(context: Context) -> Iterator[Repair]:
    yield from _state_edit(context, "detach_state", "{}.detach()")


def restart_state(context: Context) -> Iterator[Repair]:
    yield from _state_edit(context, "restart_state", "torch.zeros_like({})")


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
            lines = [
                f"{name} = {mapped_over(name, steps, template)}" for name, steps in dict(filter(None, names)).items()
            ]
            splice = splices.at_end_of_turn(spot, lines)
            imports = context.torch(spot.code) if "torch" in template else []
            yield with_effect(context, Repair(action, _split_subject(names), (splice, *imports)))
            return
    if action == "detach_state":
        yield from at_the_store(context, action)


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
