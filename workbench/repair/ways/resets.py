"""Repairs that start a total or a collection afresh once its backward is over."""

import ast
import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from workbench.repair import splices
from workbench.repair.carried import split_holder
from workbench.repair.context import Context
from workbench.repair.edits import Repair
from workbench.repair.ways.retain import without_retain_graph
from workbench.syntax import variables
from workbench.syntax.code import Code


class _Start(NamedTuple):
    """Where something is set to zero, or made empty."""

    code: Code
    statement: ast.Assign
    key: str
    value: str


def reset(context: Context) -> Iterator[Repair]:
    carry = context.fault.carry
    assert carry is not None
    consumer = context.spot(carry.read.site)
    storings = (
        [carry.store.storing] if carry.store else list(variables.storings(consumer.statement)) if consumer else []
    )
    loop = context.loop_statement(carry.loop)
    starts = _starts(context, variables.key(storings[0].target), loop[0] if loop else None) if storings else []
    if not starts:
        return
    if loop and isinstance(storings[0].target, ast.Name) and _runs_backward_each_turn(context, loop[1]):
        code, statement, _ = loop
        changes = [splices.before(code, statement.body[0], [f"{start.key} = {start.value}" for start in starts])]
        for old in dict.fromkeys(start.statement for start in starts if start.code is code):
            if variables.binds(old) <= {start.key for start in starts} and code.scope(old) is code.scope(statement):
                with contextlib.suppress(splices.NoRoom):  # it does no harm where it is
                    changes.append(splices.without(code, old))
        yield without_retain_graph(context, Repair("reset", starts[0].key, tuple(changes)))
    else:
        yield from _after_backward(context, starts)


def _after_backward(context: Context, starts: list[_Start]) -> Iterator[Repair]:
    fault = context.fault
    assert fault.carry is not None and fault.backward is not None
    for spot in reversed(context.program.spots(fault.backward.site)):
        for holder in (fault.carry.holders or [()])[0]:
            name, steps = split_holder(holder)
            is_visible = holder.depth in (-1, spot.depth) and holder.root in variables.reads(spot.scope)
            if is_visible and re.search(rf"\b{re.escape(starts[0].key)}$", name):
                names = [name.removesuffix(starts[0].key) + start.key for start in starts]
                lines = [f"{each}.clear()" for each in names] if steps else [f"{name} = {starts[0].value}"]
                yield without_retain_graph(context, Repair("reset", name, (splices.at_end_of_turn(spot, lines),)))
                return


def _runs_backward_each_turn(context: Context, loop: ast.stmt) -> bool:
    assert context.fault.backward is not None
    for spot in context.program.spots(context.fault.backward.site):
        around = list(spot.code.around(spot.statement))
        if loop in around:
            return not any(isinstance(outer, ast.If) for outer in around[: around.index(loop)])
    return False


def _starts(context: Context, key: str, first: Code | None) -> list[_Start]:
    """The start of the carrier, and of the lists that run parallel to it, as rewards do to log-probabilities."""
    for code in ([first] if first else []) + context.program.codes():
        found = [
            _Start(code, statement, variables.key(storing.target), code.text(storing.value))
            for statement in code.statements
            if isinstance(statement, ast.Assign)
            for storing in variables.storings(statement)
            if variables.is_fresh_start(storing.value)
        ]
        if own := next((start for start in found if start.key == key), None):
            near = [
                s
                for s in found
                if s is not own and s.value == own.value == "[]" and s.statement in code.block(own.statement)
            ]
            return [own, *(start for start in near if _goes_into_the_loss(context, start.key))]
    return []


def _goes_into_the_loss(context: Context, key: str) -> bool:
    """Whether a list is read on the way to the backward. One that is only appended to there is a log."""
    assert context.fault.carry is not None
    for spot in context.program.spots(context.fault.carry.read.site)[-1:]:
        region = next(iter(spot.code.loops(spot.statement)[-1:]), spot.scope)
        appended = {getattr(call.func, "value", None) for call in variables.calls(region, "append")}
        backward = max((call.lineno for call in variables.calls(region, "backward")), default=1 << 30)
        uses = (
            part for part in ast.walk(region) if isinstance(part, (ast.Name, ast.Attribute)) and part not in appended
        )
        return any(variables.key(use) == key and use.lineno <= backward for use in uses)
    return False
