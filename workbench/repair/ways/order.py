"""Repairs of a write between a forward pass and its backward: move the write, or else redo the forward pass."""

import ast
import re
from collections.abc import Iterator

from workbench.repair import splices
from workbench.repair.context import Context, in_one_block
from workbench.repair.edits import Repair, Splice
from workbench.repair.ways.recompute import redo_forward
from workbench.syntax import variables
from workbench.syntax.code import Code
from workbench.trace.tables import Wrote

_RESTORING = re.compile(r"load_state_dict|\.data =|copy_")


def reorder(context: Context) -> Iterator[Repair]:
    """After an optimizer's step, a `zero_grad` before the backward shows that the next loss is meant for new weights."""
    fault = context.fault
    met = fault.backward and fault.writes and context.meeting(fault.writes[0].site, fault.backward.site)
    ways = [_move_write, redo_forward]
    if met and fault.writes[0].flags & Wrote.STEP:
        code, write, backward = met
        block = code.block(write)
        following = block[block.index(write) + 1 : block.index(backward) + 1]
        own_step = variables.called(getattr(write, "value", write)) == "step"
        if not own_step or any(variables.calls(statement, "zero_grad") for statement in following):
            may_move = own_step and not _reaches_stepped_weights(context)
            ways = [redo_forward, _move_write] if may_move else [redo_forward]
    for way in ways:
        yield from way(context)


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
    lines = [line for statement in moved for line in splices.lines_of(code, statement)]
    restores = _RESTORING.search(fault.writes[0].call) and not variables.calls(write, "lerp")
    steps = (
        [s for s in later if variables.calls(s, "step")] if not (restores or fault.writes[0].flags & Wrote.STEP) else []
    )
    removal = [splices.without(code, statement) for statement in moved]
    in_closure = not steps and later and isinstance(later[-1], ast.Return) and not restores
    if in_closure and forward and forward[2] is write and not fault.writes[0].flags & Wrote.STEP:
        placed = splices.before(code, forward[1], lines)
    else:
        placed = splices.after(code, steps[0] if steps else backward, lines)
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
    text = placed.text if inside else splices.under(spot.code, [outer], "with torch.no_grad():").text
    if re.search(r"\.data\s*[-+*/]?=", text):
        return []
    text = re.sub(r"\.data\b", "", text)
    if inside:
        indent = text[: len(text) - len(text.lstrip())]
        text = f"{indent}with torch.no_grad():\n" + "".join(f"    {line}\n" for line in text.splitlines())
        return [placed._replace(text=text), *context.torch(code)]
    return [placed, splices.under(spot.code, [outer], "")._replace(text=text), *context.torch(spot.code)]
