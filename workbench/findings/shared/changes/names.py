"""Chooses the names by which the author would know a changed tensor."""

import ast
from itertools import takewhile
from typing import NamedTuple

from workbench.analysis.events import Event
from workbench.analysis.run import Run
from workbench.findings.context import Context
from workbench.source import variables
from workbench.source.program import SourceLocation
from workbench.trace.records import Conflict
from workbench.trace.tables import NONE


class TensorNames(NamedTuple):
    observed: list[str]
    from_source: list[str]

    @property
    def all(self) -> list[str]:
        return list(dict.fromkeys([*self.observed, *self.from_source]))


def names_of(context: Context, conflict: Conflict, write: Event) -> TensorNames:
    """Return the names of a conflict's tensor, best first."""
    saving = context.program.location(context.trace.site_of(conflict.node))
    writing = context.program.location(write.site)
    aliases = list(context.run.aliases.get(write.site, ()))
    written_as = []
    if writing and (target := _target(context, writing, write)):
        written_as.append(writing.code.text(target))
        variable = variables.root(target)
        loop_variables = variables.binds(*(loop.target for loop in writing.loops if isinstance(loop, ast.For)))
        if variable in loop_variables:  # when its aliases were noted, it may have held another tensor
            aliases = [alias for alias in aliases if alias == variable]

    observed = [*context.run.weight_names([conflict.weight]), *conflict.names, *aliases]
    has_only_local_names = not conflict.names and conflict.weight == NONE
    if saving and has_only_local_names and not set(written_as).isdisjoint(aliases):
        mentioned = variables.reads(saving.node) | variables.binds(saving.statement)
        observed.sort(key=lambda name: name not in mentioned)
    return TensorNames(observed, [*written_as, *_saved_as(saving, conflict)])


def other_names(run: Run, conflicts: list[Conflict]) -> list[str]:
    """Return one name for the tensor of each conflict."""
    each = [run.weight_names([conflict.weight]) or conflict.names for conflict in conflicts]
    return [names[0] for names in each if names]


def _target(context: Context, writing: SourceLocation, write: Event) -> ast.expr | None:
    """Return what the writing line writes to, if it names it."""
    if write.is_step or not write.was_seen:
        return None
    if isinstance(writing.node, ast.Call) and not _writes_itself(context, writing.node, write):
        return None
    target = variables.written(writing.node if write.call else writing.statement, context.program.imports(writing.code))
    while isinstance(target, ast.Attribute) and target.attr == "data":
        target = target.value
    return target if isinstance(target, (ast.Name, ast.Attribute, ast.Subscript)) else None


def _writes_itself(context: Context, call: ast.Call, write: Event) -> bool:
    """False for a call such as `load_state_dict(start)` or `layers(x)`, whose argument is not what it changes."""
    if variables.called(call) == write.call or variables.keyword(call, "out") is not None:
        return True
    within_call = takewhile(lambda frame: not frame.user, reversed(context.trace.stack(write.site)))
    return write.is_tracked and sum(frame.function.endswith(".forward") for frame in within_call) <= 1


def _saved_as(saving: SourceLocation | None, conflict: Conflict) -> list[str]:
    if conflict.slot.startswith("ctx."):
        return [conflict.slot]
    if saving is None or conflict.slot != "result":
        return []
    statement = saving.statement
    if isinstance(statement, ast.Assign) and statement.value is saving.node:
        return [saving.code.text(statement.targets[0])]
    return []
