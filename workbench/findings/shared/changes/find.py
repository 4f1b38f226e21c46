"""Groups conflicts by the line that wrote, and gathers what is known about each group."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Protocol

from workbench.analysis.events import Event, backward_event, merged_by_line, node_event
from workbench.analysis.run import Run
from workbench.findings.context import Context
from workbench.findings.shared.carry.carry import Carry
from workbench.findings.shared.carry.find import carried_lines, find_carry
from workbench.findings.shared.changes.finding import Changed, Occasion
from workbench.findings.shared.changes.names import names_of, other_names
from workbench.trace.records import Conflict
from workbench.trace.tables import NONE


class WritesOf(Protocol):
    def __call__(self, conflict: Conflict, most: int | None = None) -> list[Event]:
        """Return the writes between a conflict's save and its backward, in order."""


def by_writing_line(context: Context, kind: str, writes_of: WritesOf) -> Iterator[list[Conflict]]:
    """Yield the conflicts of one kind in groups. Where the write was not seen, the saving line stands in for it."""
    trace = context.trace
    groups: dict[object, list[Conflict]] = defaultdict(list)
    for conflict in trace.notes.conflicts:
        if conflict.kind != kind:
            continue
        for write in writes_of(conflict, most=1):
            site = write.site if write.was_seen else trace.site_of(conflict.node)
            groups[trace.line_at(site), write.was_seen].append(conflict)
    yield from groups.values()


def changed(context: Context, conflicts: list[Conflict], backward: int, writes_of: WritesOf) -> Changed:
    """Return the finding for a group of conflicts, as one of its backwards met them."""
    trace = context.trace
    conflicts = sorted(conflicts, key=lambda conflict: (conflict.backward != backward, -conflict.node))
    lead = conflicts[0]
    saves = [node_event(trace, conflict.node) for conflict in conflicts]
    writes = merged_by_line(trace, writes_of(lead))
    names = names_of(context, lead, writes[0])
    carry = _carry(context, conflicts, backward, writes[0])
    return Changed(
        time=backward,
        conflicts=conflicts,
        saved=saves[0],
        other_saves=merged_by_line(trace, saves)[1:],
        writes=writes,
        backward=backward_event(trace, backward),
        occasion=_occasion(context.run, lead, writes[0]),
        own_names=names.all,
        names=list(dict.fromkeys([*names.all, *other_names(context.run, conflicts)])),
        name_is_from_source=not names.observed,
        carry=carry,
        carried=carried_lines(context, carry),
    )


def _carry(context: Context, conflicts: list[Conflict], backward: int, write: Event) -> Carry | None:
    nodes = [conflict.node for conflict in conflicts if conflict.backward == backward]
    carry = find_carry(context, nodes, backward)
    loops_around_backward = context.trace.loops_at(backward_event(context.trace, backward).site)
    if carry and write.is_tracked and carry.loop not in loops_around_backward:
        return None  # the whole loop is a part of this backward's forward pass
    return carry


def _occasion(run: Run, conflict: Conflict, write: Event) -> Occasion:
    if not write.was_seen and conflict.route != "numpy":
        return Occasion.UNKNOWN
    if write.call == "broadcast_buffers":
        return Occasion.BROADCAST
    # A framework may call the whole training step as a module, so only a deeper call counts as a forward pass.
    backward = backward_event(run.trace, conflict.backward)
    is_in_a_module = run.module_depth(write.site) > run.module_depth(backward.site)
    is_update_by_hand = conflict.weight != NONE and not write.is_tracked and not is_in_a_module
    if write.is_step or is_update_by_hand:
        return Occasion.STEP
    if any(frame.function == "_engine_run_backward" and not frame.user for frame in run.trace.stack(write.site)):
        return Occasion.BACKWARD
    return Occasion.FORWARD if write.is_tracked or conflict.slot.startswith("result") else Occasion.REFILL
