"""Repairs that change when things happen: move the write, or run the forward pass later or again."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from workbench.diagnose.fault import Event
from workbench.repair import edits
from workbench.repair.context import Context, in_one_block
from workbench.repair.edits import Repair, Splice
from workbench.repair.retain import without_retain_graph
from workbench.syntax import variables
from workbench.syntax.code import Code, Loop
from workbench.trace.tables import Wrote, between

_RESTORING = re.compile(r"load_state_dict|\.data =|copy_")


def reorder(context: Context) -> Iterator[Repair]:
    """After an optimizer's step, a `zero_grad` before the backward shows that the next loss is meant for new weights."""
    fault = context.fault
    met = fault.backward and fault.writes and context.meeting(fault.writes[0].site, fault.backward.site)
    ways = [_move_write, _redo_forward]
    if met and fault.writes[0].flags & Wrote.STEP:
        code, write, backward = met
        block = code.block(write)
        following = block[block.index(write) + 1 : block.index(backward) + 1]
        own_step = variables.called(getattr(write, "value", write)) == "step"
        if not own_step or any(variables.calls(statement, "zero_grad") for statement in following):
            ways = [_redo_forward] + [_move_write] * (own_step and not _reaches_stepped_weights(context))
    for way in ways:
        yield from way(context)


def after_first_step(context: Context) -> Iterator[Repair]:
    """Two backwards share a graph, with a step between them: the second needs a forward pass of its own."""
    fault = context.fault
    for step in between(context.run.iterations.steps, fault.writes[0].time, fault.time)[-1:]:
        stepped = replace(fault, writes=[Event(int(step["site"]), int(step["time"]))])
        yield from _redo_forward(replace(context, fault=stepped))


def _reaches_stepped_weights(context: Context) -> bool:
    """A step that is put off would also apply this backward's gradients: the popular wrong repair of a GAN."""
    row = context.run.trace.backward(context.fault.time)
    reached = context.run.edges.weights_below([int(row["root"])]) if row is not None else []
    return context.fault.conflicts[0].weight in reached


def _move_write(context: Context) -> Iterator[Repair]:
    fault = context.fault
    met = fault.backward and fault.writes and context.meeting(fault.writes[0].site, fault.backward.site)
    if not met:
        return
    code, write, backward = met
    block = code.block(write)
    later = block[block.index(backward) + 1 :]
    saved = fault.saved and context.meeting(fault.saved.site, fault.writes[0].site)
    forward = saved and in_one_block(code, saved[1], write) if saved and saved[0] is code else None
    if block.index(write) > block.index(backward) or _holds(write, context, fault.saved.site if fault.saved else -1):
        return
    moved = [write, *_further_writes(context, code, block[block.index(write) + 1 : block.index(backward)])]
    skipped = [s for s in block[block.index(write) + 1 : block.index(backward) + 1] if s not in moved]
    if any(variables.binds(s) & variables.reads(other) - variables.binds(other) for s in moved for other in skipped):
        return
    lines = [line for statement in moved for line in edits.lines_of(code, statement)]
    restores = _RESTORING.search(fault.writes[0].call) and not variables.calls(write, "lerp")
    steps = (
        [s for s in later if variables.calls(s, "step")] if not (restores or fault.writes[0].flags & Wrote.STEP) else []
    )
    removal = [edits.without(code, statement) for statement in moved]
    in_closure = not steps and later and isinstance(later[-1], ast.Return) and not restores
    if in_closure and forward and forward[2] is write and not fault.writes[0].flags & Wrote.STEP:
        placed = edits.before(code, forward[1], lines)
    else:
        placed = edits.after(code, steps[0] if steps else backward, lines)
    repair = Repair("move_write", "", (*removal, placed))
    yield repair
    if checked := _through_no_grad(context, code, moved, placed):
        yield Repair("move_checked_write", repair.subject, (*removal, *checked))


def _holds(statement: ast.stmt, context: Context, site: int) -> bool:
    return any(statement in spot.code.around(spot.statement) for spot in context.program.spots(site))


def _further_writes(context: Context, code: Code, statements: list[ast.stmt]) -> list[ast.stmt]:
    """The statements in between that write to the same tensor again."""
    return [s for s in statements if any(_holds(s, context, write.site) for write in context.fault.writes[1:])]


def _through_no_grad(context: Context, code: Code, moved: list[ast.stmt], placed: Splice) -> list[Splice]:
    """The same move, with `.data` replaced by `no_grad` so that PyTorch will notice if it ever happens again."""
    spot = context.spot(context.fault.writes[0].site)
    if spot is None or context.fault.conflicts[0].route != "data" or context.fault.writes[0].call == ".data =":
        return []
    loops = spot.code.loops(spot.statement)
    inside = any(spot.statement in ast.walk(statement) for statement in moved)
    outer = loops[-1] if loops and not inside else spot.statement
    text = placed.text if inside else edits.under(spot.code, [outer], "with torch.no_grad():").text
    if re.search(r"\.data\s*[-+*/]?=", text):
        return []
    text = re.sub(r"\.data\b", "", text)
    if inside:
        indent = text[: len(text) - len(text.lstrip())]
        text = f"{indent}with torch.no_grad():\n" + "".join(f"    {line}\n" for line in text.splitlines())
        return [placed._replace(text=text), *context.torch(code)]
    return [placed, edits.under(spot.code, [outer], "")._replace(text=text), *context.torch(spot.code)]


def _redo_forward(context: Context) -> Iterator[Repair]:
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
    needed = _feeding(_fed_by(earlier, starts), block[block.index(step) + 1 : block.index(backward) + 1])
    if needed and set(starts) <= set(needed):
        last = max((s for s in block[: block.index(backward)] if s is step or _is_step(s)), key=block.index)
        kept = _feeding(needed, [s for s in earlier if s not in needed] + [step])
        if any(variables.binds(s) & variables.reads(s) or variables.calls(s, "backward", "step") for s in kept):
            return  # running it twice would not give the same value
        removal = [edits.without(code, statement) for statement in needed if statement not in kept]
        placed = edits.after(code, last, [line for statement in needed for line in edits.lines_of(code, statement)])
        yield Repair("recompute" if kept else "move_forward", _bound(needed), (*removal, placed))


def _is_step(statement: ast.stmt) -> bool:
    return variables.called(getattr(statement, "value", statement)) == "step"


def _fed_by(statements: Sequence[ast.stmt], starts: list[ast.stmt]) -> list[ast.stmt]:
    found, names = [], set[str]()
    for statement in statements:
        if statement in starts or (variables.reads(statement) & names and variables.binds(statement)):
            found.append(statement)
            names |= variables.binds(statement)
    return found


def _feeding(statements: list[ast.stmt], users: list[ast.stmt]) -> list[ast.stmt]:
    found, names = [], set[str]()
    for user in reversed(users):
        names = names - variables.binds(user) | variables.reads(user)
    for statement in reversed(statements):
        if variables.binds(statement) & names:
            found.append(statement)
            names |= variables.reads(statement)
    return found[::-1]


def _bound(statements: list[ast.stmt]) -> str:
    return ", ".join(sorted(variables.binds(statements[0])))


def after_the_step(context: Context) -> Iterator[Repair]:
    """A value for the next iteration is computed before this iteration's step: compute it after."""
    fault, carry = context.fault, context.fault.carry
    met = carry and fault.writes and context.meeting(context.run.trace.site_of(carry.producer), fault.writes[0].site)
    if not met:
        return
    code, making, step = met
    block = code.block(making)
    following = block[block.index(making) + 1 : block.index(step) + 1]
    moved = _fed_by([making, *following], [making])
    others = [statement for statement in following if statement not in moved]
    if not following or not variables.binds(making) or _feeding(moved, others) or step in moved:
        return
    if not any(variables.binds(other) & variables.reads(statement) for other in others for statement in moved):
        lines = [line for statement in moved for line in edits.lines_of(code, statement)]
        removal = (edits.without(code, statement) for statement in moved)
        yield Repair("move_forward", _bound(moved), (*removal, edits.after(code, step, lines)))


def inside_the_loop(context: Context) -> Iterator[Repair]:
    """A value that was computed once, above the loop, is computed in each turn."""
    carry = context.fault.carry
    assert carry is not None
    loop = loop_statement(context, carry.loop)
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
    needed = _feeding(_fed_by(simple, [s for _, s in starts]), [*statement.body])
    made = variables.binds(ast.Module(needed, []))
    updated = {variables.root(part.target) for part in ast.walk(statement) if isinstance(part, ast.AugAssign)}
    if not needed or variables.reads(ast.Module(needed, [])) & variables.binds(statement) - updated - made:
        return  # inside the loop, its operands would mean something else
    header = statement.test if isinstance(statement, ast.While) else statement.iter
    still_read = variables.reads(ast.Module([s for s in stretch if s not in needed], [])) | variables.reads(header)
    keeps = outer is None or bool(still_read & made)
    lines = [line for s in needed for line in edits.lines_of(home, s)]
    removal = () if keeps else tuple(edits.without(home, s) for s in needed)
    repair = Repair("recompute", _bound(needed), (*removal, edits.before(code, statement.body[0], lines)))
    yield without_retain_graph(context, repair)


def _builds_state(statement: ast.stmt) -> bool:
    return bool(re.search(r"optim\.|Parameter\(|requires_grad", ast.unparse(statement)))


def loop_statement(context: Context, loop: int) -> tuple[Code, Loop, int] | None:
    record = context.run.notes.loops[loop]
    header = context.run.notes.frames[record.header]
    code = context.program.code(header.source)
    found = [
        node
        for node in code.statements
        if isinstance(node, Loop) and node.lineno <= header.line <= (node.end_lineno or 0)
    ]
    found = [node for node in found if header.line <= node.body[0].lineno]
    return (code, found[0], record.depth) if found and header.user else None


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
