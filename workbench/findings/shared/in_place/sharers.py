"""Finds the other names that would see a write, and that would no longer see it if it made a new tensor."""

import ast
from typing import NamedTuple

from workbench.findings.context import Context
from workbench.source import usage, variables
from workbench.source.code import Code, Function
from workbench.source.program import SourceLocation
from workbench.source.remembering import remembered
from workbench.trace.records import GLOBAL, Holder, Owner

_IMMUTABLE = (Owner.TUPLE, Owner.MIXED_TUPLE, Owner.NAMED_TUPLE, Owner.FROZEN_DATACLASS)


class Onlookers(NamedTuple):
    names: list[str]
    """The names that shared the memory, and may be read afterwards."""
    are_all_known: bool

    @property
    def are_ruled_out(self) -> bool:
        return self.are_all_known and not self.names


def onlookers(context: Context, site: int, target: ast.expr | None) -> Onlookers:
    """Return who else sees the write at a site. `target` is the expression that gets the new tensor instead."""
    record = context.run.sharers_at(site)
    locations = context.program.locations(site)
    if record is None or not locations:
        return Onlookers([], are_all_known=False)
    holders = list(record.holders)
    if own := next((holder for holder in holders if target and _is_target(holder, locations[-1], target)), None):
        holders.remove(own)
    names = [holder.name for holder in holders if _may_be_read(context, holder, locations)]
    return Onlookers(list(dict.fromkeys(names)), record.complete and not _picks_other_tensors(target))


def can_be_assigned(context: Context, site: int, target: ast.expr) -> bool:
    """Return False if the target was seen to be a field of a tuple or of a frozen record."""
    record = context.run.sharers_at(site)
    write = context.program.location(site)
    if isinstance(target, ast.Name) or record is None or write is None:
        return True
    own = next((holder for holder in record.holders if _is_target(holder, write, target)), None)
    return own is None or own.steps[-1][1] not in _IMMUTABLE


def _picks_other_tensors(target: ast.expr | None) -> bool:
    """`fast[name]` is another tensor each time that the line runs, and only the first one's names are known."""
    indexes = [part.slice for part in ast.walk(target) if isinstance(part, ast.Subscript)] if target else []
    return bool(variables.reads(*indexes))


def _is_target(holder: Holder, write: SourceLocation, target: ast.expr) -> bool:
    is_visible = holder.depth in (GLOBAL, write.depth)
    step_count = ast.unparse(target).count("[") + ast.unparse(target).count(".")
    return is_visible and holder.root == variables.root(target) and bool(holder.steps) == bool(step_count)


def _may_be_read(context: Context, holder: Holder, locations: list[SourceLocation]) -> bool:
    """What an object or a container holds can be read from anywhere. A variable is followed through its own function."""
    if holder.steps:
        return True
    if holder.depth == GLOBAL and _is_read_by_a_function(context, holder.root):
        return True
    for location in locations:
        is_its_frame = (
            isinstance(location.scope, ast.Module) if holder.depth == GLOBAL else location.depth == holder.depth
        )
        if is_its_frame:
            return _is_read_from_here_on(location, holder.root)
    return True


def _is_read_from_here_on(location: SourceLocation, name: str) -> bool:
    """In `x + block(x)`, the sum reads `x` after the block has run."""
    inside_call = set(ast.walk(location.node))
    for part in ast.walk(location.statement):
        is_read = isinstance(part, ast.Name) and part.id == name and isinstance(part.ctx, ast.Load)
        if is_read and part not in inside_call:
            return True
    is_replaced = isinstance(location.statement, ast.Assign) and name in variables.binds(location.statement)
    return not is_replaced and usage.is_read_after(location.code, location.statement, name)


def _is_read_by_a_function(context: Context, name: str) -> bool:
    return any(name in _read_by_functions(code) for code in context.program.codes())


@remembered
def _read_by_functions(code: Code) -> set[str]:
    """Return the variables that some function reads, and that are not its own."""
    names = set()
    for function in (statement for statement in code.statements if isinstance(statement, Function)):
        parameters = {part.arg for part in ast.walk(function.args) if isinstance(part, ast.arg)}
        names |= variables.reads(function) - variables.binds(function) - parameters
    return names
