"""Finds the statement that put a tensor where it was seen to be held."""

import ast
import re
from collections.abc import Sequence
from typing import NamedTuple

from workbench.syntax import variables
from workbench.syntax.code import Code, Function, Program, Spot
from workbench.syntax.variables import Storing
from workbench.trace.records import Holder


class Store(NamedTuple):
    code: Code
    statement: ast.stmt
    storing: Storing
    holder: Holder
    rest: tuple[tuple[str, str], ...]
    """The holder's steps beyond the statement's target: where the tensor lies within what was stored."""
    distance: int
    """0: the statement was running when the tensor was made. 1: its function was. 2: a function that those call."""


def _keys(holder: Holder) -> list[tuple[str, int]]:
    """The words of a holder's name with the number of steps up to each, the likeliest container first."""
    words = [(holder.root, 0)]
    for position, (step, _) in enumerate(holder.steps, 1):
        if re.fullmatch(r"\[\d+\]", step):
            break
        words.append((step.strip(".[]'\""), position))
    return words[::-1]


def find_store(program: Program, holders: Sequence[Holder], made_at: int) -> Store | None:
    spots = program.spots(made_at)
    found = [store for holder in holders if (store := _store_for(program, holder, spots))]
    return min(found, key=lambda store: (not store.storing.adds, store.distance), default=None)


def _store_for(program: Program, holder: Holder, spots: list[Spot]) -> Store | None:
    called = {variables.called(node) for spot in spots for node in ast.walk(spot.scope)}
    for word, steps in _keys(holder):
        found = []
        for code in program.codes():
            for statement in code.statements:
                for storing in variables.storings(statement):
                    if variables.key(storing.target) == word and not variables.is_fresh_start(storing.value):
                        distance = _distance(code, statement, storing, spots, called)
                        if distance is not None and (steps == len(holder.steps) or _may_fill(storing, holder, steps)):
                            found.append(
                                Store(code, statement, storing, holder, _rest(storing, holder, steps), distance)
                            )
        if found:
            return min(found, key=lambda store: (store.distance, not _is_fed(store, spots), -store.statement.lineno))
    return None


def _may_fill(storing: Storing, holder: Holder, steps: int) -> bool:
    """`model = Net()` is no store of `model.hidden`, but `state = cell(...)` is one of `state[0]`."""
    return storing.adds or holder.steps[steps][1] not in ("object", "module")


def _rest(storing: Storing, holder: Holder, steps: int) -> tuple[tuple[str, str], ...]:
    target = storing.target
    while isinstance(target, ast.Subscript) and not isinstance(getattr(target.slice, "value", None), str):
        steps += not isinstance(target.slice, ast.Slice)
        target = target.value
    assigns_item = isinstance(storing.target, ast.Subscript) and isinstance(storing.target.ctx, ast.Store)
    return holder.steps[steps + (storing.adds and not assigns_item) :]


def _distance(code: Code, statement: ast.stmt, storing: Storing, spots: list[Spot], called: set[str]) -> int | None:
    scope = code.scope(statement)
    if any(spot.statement is statement for spot in spots):
        return 0
    for spot in spots:
        same_loop = spot.scope is scope and set(code.loops(statement)) & set(code.loops(spot.statement))
        if same_loop or (spot.scope is scope and statement.lineno > spot.statement.lineno):
            return 1
    outlives = storing.adds or not isinstance(storing.target, ast.Name)
    if isinstance(scope, Function) and scope.name != "__init__" and outlives:
        return 2 if scope.name in called else 3
    return None


def _is_fed(store: Store, spots: list[Spot]) -> bool:
    return any(variables.binds(spot.statement) & variables.reads(store.storing.value) for spot in spots)
