"""Repairs that run a part of the forward pass later, or again."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace

from workbench.diagnose.fault import Event
from workbench.repair import splices
from workbench.repair.context import Context
from workbench.repair.edits import Repair
from workbench.repair.ways.retain import without_retain_graph
from workbench.syntax import variables
from workbench.syntax.code import Code, Loop
from workbench.trace.tables import between


def redo_forward(context: Context) -> Iterator[Repair]:
    """Run the statements between the save and the backward after the write: moved where possible, else repeated."""
    fault = context.fault
    write = fault.writes[0].site if fault.writes else -1
    met = fault.backward and context.meeting(write, fault.backward.site)
    saves = [context.meeting(event.site, write) for event in (fault.saved, *fault.other_saves) if event]
    if not met or not all(saves):
        return
    code, step, backward = met
    block = code.block(step)
    starts = [found[1] for found in saves if found and found[2] is step]
    if len(starts) != len(saves) or block.index(step) > block.index(backward):
        return
    earlier = block[min(map(block.index, starts)) : block.index(step)]
    needed = variables.feeding(
        variables.fed_by(earlier, starts), block[block.index(step) + 1 : block.index(backward) + 1]
    )
    if needed and set(starts) <= set(needed):
        last = max((s for s in block[: block.index(backward)] if s is step or _is_step(s)), key=block.index)
        kept = variables.feeding(needed, [s for s in earlier if s not in needed] + [step])
        if any(variables.binds(s) & variables.reads(s) or variables.calls(s, "backward", "step") for s in kept):
            return  # running it twice would not give the same value
        removal = [splices.without(code, statement) for statement in needed if statement not in kept]
        placed = splices.after(code, last, [line for statement in needed for line in splices.lines_of(code, statement)])
        yield Repair("recompute" if kept else "move_forward", _bound(needed), (*removal, placed))


def after_first_step(context: Context) -> Iterator[Repair]:
    """Two backwards share a graph, with a step between them: the second needs a forward pass of its own."""
    fault = context.fault
    for step in between(context.run.iterations.steps, fault.writes[0].time, fault.time)[-1:]:
        stepped = replace(fault, writes=[Event(int(step["site"]), int(step["time"]))])
        yield from redo_forward(replace(context, fault=stepped))


def after_the_step(context: Context) -> Iterator[Repair]:
    """A value for the next iteration is computed before this iteration's step: compute it after."""
    fault, carry = context.fault, context.fault.carry
    met = carry and fault.writes and context.meeting(context.run.trace.site_of(carry.producer), fault.writes[0].site)
    if not met:
        return
    code, making, step = met
    block = code.block(making)
    following = block[block.index(making) + 1 : block.index(step) + 1]
    moved = variables.fed_by([making, *following], [making])
    others = [statement for statement in following if statement not in moved]
    if not following or not variables.binds(making) or variables.feeding(moved, others) or step in moved:
        return
    if not any(variables.binds(other) & variables.reads(statement) for other in others for statement in moved):
        lines = [line for statement in moved for line in splices.lines_of(code, statement)]
        removal = (splices.without(code, statement) for statement in moved)
        yield Repair("move_forward", _bound(moved), (*removal, splices.after(code, step, lines)))


def inside_the_loop(context: Context) -> Iterator[Repair]:
    """A value that was computed once, above the loop, is computed in each turn."""
    carry = context.fault.carry
    assert carry is not None
    loop = context.loop_statement(carry.loop)
    if loop is None:
        return
    code, statement, depth = loop
    starts = _definitions(context, code, statement, depth)
    if not starts or len({id(found[0]) for found in starts}) > 1:
        return
    home = starts[0][0]
    block = home.block(starts[0][1])
    outer = next((s for s in code.around(statement) if s in block), None)
    stretch = block[min(block.index(s) for _, s in starts if s in block) : block.index(outer) if outer else None]
    simple = [s for s in stretch if isinstance(s, (ast.Assign, ast.AugAssign)) and not _builds_state(s)]
    needed = variables.feeding(variables.fed_by(simple, [s for _, s in starts]), [*statement.body])
    made = variables.binds(ast.Module(needed, []))
    updated = {variables.root(part.target) for part in ast.walk(statement) if isinstance(part, ast.AugAssign)}
    if not needed or variables.reads(ast.Module(needed, [])) & variables.binds(statement) - updated - made:
        return  # inside the loop, its operands would mean something else
    header = statement.test if isinstance(statement, ast.While) else statement.iter
    still_read = variables.reads(ast.Module([s for s in stretch if s not in needed], [])) | variables.reads(header)
    keeps = outer is None or bool(still_read & made)
    lines = [line for s in needed for line in splices.lines_of(home, s)]
    removal = () if keeps else tuple(splices.without(home, s) for s in needed)
    repair = Repair("recompute", _bound(needed), (*removal, splices.before(code, statement.body[0], lines)))
    yield without_retain_graph(context, repair)


def _is_step(statement: ast.stmt) -> bool:
    return variables.called(getattr(statement, "value", statement)) == "step"


def _bound(statements: list[ast.stmt]) -> str:
    return ", ".join(sorted(variables.binds(statements[0])))


def _builds_state(statement: ast.stmt) -> bool:
    return bool(re.search(r"optim\.|Parameter\(|requires_grad", ast.unparse(statement)))


def _definitions(context: Context, code: Code, loop: Loop, depth: int) -> list[tuple[Code, ast.stmt]]:
    """The statements outside the loop that made the carried tensors, or the object that has cached one."""
    assert context.fault.carry is not None
    trace = context.run.trace
    found: list[tuple[Code, ast.stmt]] = []
    for site in {
        trace.site_of(node)
        for node in (context.fault.conflicts[0].node, *(old for _, old in context.fault.carry.crossings))
    }:
        for spot in context.program.spots(site):
            if (
                spot.depth == depth
                and loop not in spot.code.around(spot.statement)
                and isinstance(spot.statement, ast.Assign)
            ):
                found.append((spot.code, spot.statement))
    roots = {holder.root for holders in context.fault.carry.holders for holder in holders} - variables.binds(loop)
    for other in () if found else (code, *context.program.codes()):
        scope = code.scope(loop) if other is code else other.tree
        bound = [s for s in other.in_scope(scope) if isinstance(s, ast.Assign) and variables.binds(s) & roots]
        bound = [s for s in bound if (other is not code or s.lineno < loop.lineno) and not _is_model(context, s)]
        if bound:
            return [(other, bound[-1])]
    return found


def _is_model(context: Context, statement: ast.stmt) -> bool:
    return any(re.split(r"[.\[]", weight.name)[0] in variables.binds(statement) for weight in context.run.notes.weights)


def without_cache(context: Context) -> Iterator[Repair]:
    """A value that is computed on first use and kept, by `if ... is None:` or `cached_property`, is computed each time."""
    carry = context.fault.carry
    assert carry is not None
    for spot in reversed(context.program.spots(context.run.trace.site_of(carry.producer))):
        code, guard = spot.code, spot.code.parent[spot.statement]
        kept = {f"{ast.unparse(storing.target)} is None" for storing in variables.storings(spot.statement)}
        if isinstance(guard, ast.If) and ast.unparse(guard.test) in kept and guard.body == [spot.statement]:
            if not guard.orelse:
                yield Repair("no_cache", carry.name, (splices.swap(code, guard, code.text(spot.statement)),))
            return
        for decorator in getattr(spot.scope, "decorator_list", ()):
            if variables.key(decorator) == "cached_property":
                yield Repair("no_cache", carry.name, (splices.swap(code, decorator, "property"),))
                return
