"""Chooses the names by which the author would know a tensor."""

import ast

from workbench.diagnose.fault import Event
from workbench.graph.run import Run
from workbench.syntax import variables
from workbench.syntax.code import Program
from workbench.trace.records import Conflict
from workbench.trace.tables import Wrote


def names_of(run: Run, program: Program, conflict: Conflict, saved: int, write: Event | None) -> tuple[list[str], bool]:
    """The names, best first, and whether the first was only read from the source."""
    target = _target(program, write) if write and write.since is None else None
    aliases = list(dict(run.notes.aliases).get(write.site, ())) if write else []
    if target and variables.root(target[0]) in target[2]:  # a loop's variable had other aliases when they were noted
        aliases = [alias for alias in aliases if alias == variables.root(target[0])]
    observed = [*run.weight_names([conflict.weight]), *conflict.names]
    observed += aliases
    if target and target[1] in aliases and not conflict.names and conflict.weight < 0:
        observed.sort(key=lambda name: name not in _mentioned(program, saved))
    read = [*([target[1]] if target else []), *_saved_as(program, conflict, saved)]
    return list(dict.fromkeys([*observed, *read])), not observed


def _mentioned(program: Program, site: int) -> set[str]:
    spot = program.innermost(site)
    return variables.reads(spot.node) | variables.binds(spot.statement) if spot else set()


def _target(program: Program, write: Event) -> tuple[ast.expr, str, set[str]] | None:
    """What the writing line writes to, its text, and the loop variables at that line."""
    spot = program.innermost(write.site)
    if spot is None or write.flags & Wrote.STEP:
        return None
    target = variables.written(spot.node if write.call else spot.statement)
    if isinstance(spot.node, ast.Call) and not _writes_itself(spot.node, write):
        return None
    while isinstance(target, ast.Attribute) and target.attr == "data":
        target = target.value
    if not isinstance(target, (ast.Name, ast.Attribute, ast.Subscript)):
        return None
    loops = [loop for loop in spot.code.loops(spot.statement) if isinstance(loop, ast.For)]
    return target, spot.code.text(target), {name for loop in loops for name in variables.binds(loop.target)}


def _writes_itself(call: ast.Call, write: Event) -> bool:
    """False for a call such as `load_state_dict(start)`, whose argument is not what it changes."""
    return variables.called(call) == write.call or bool(write.flags & Wrote.TRACKED or variables.keyword(call, "out"))


def _saved_as(program: Program, conflict: Conflict, site: int) -> list[str]:
    if conflict.slot.startswith("ctx."):
        return [conflict.slot]
    spot = program.innermost(site)
    if (
        spot
        and conflict.slot == "result"
        and isinstance(spot.statement, ast.Assign)
        and spot.statement.value is spot.node
    ):
        return [spot.code.text(spot.statement.targets[0])]
    return []
