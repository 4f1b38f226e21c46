"""Saved tensors that changed before their backward: `stale` where PyTorch noticed, `silent` where it did not."""

from collections import defaultdict
from collections.abc import Iterator

from workbench.diagnose.backwards import backward_event, first_conflict
from workbench.diagnose.carry import find_carry
from workbench.diagnose.fault import Cause, Event, Fault
from workbench.diagnose.history import History, by_line
from workbench.diagnose.naming import names_of
from workbench.graph.run import Run
from workbench.syntax.code import Program
from workbench.trace.records import Change, Conflict
from workbench.trace.tables import FIRST_TIME, NONE, Wrote, between


class _Writes:
    def __init__(self, run: Run) -> None:
        self._trace = run.trace
        self._histories: dict[tuple[int, ...], History] = {}

    def _history(self, conflict: Conflict) -> History:
        key = (conflict.backward, conflict.storage, conflict.weight, conflict.version or 0)
        if key not in self._histories:
            self._histories[key] = History(self._trace, conflict, backward_event(self._trace, conflict.backward).site)
        return self._histories[key]

    def of(self, conflict: Conflict, most: int | None = None) -> list[Event]:
        if conflict.kind == "silent":
            return [self._silent(change) for change in conflict.changes[:most]]
        history = self._history(conflict)
        return history.writes_from(history.first_after(conflict), self._trace.site_of(conflict.node), most)

    def _silent(self, change: Change) -> Event:
        logged = between(self._trace.writes, change.time, change.time + 1)["flags"]
        since = None if change.since == NONE else change.since
        return Event(change.site, change.time, change.time, 1, change.call, int(logged[0]) if len(logged) else 0, since)

    def saved_version(self, conflict: Conflict) -> int | None:
        if conflict.kind == "silent" or conflict.node < FIRST_TIME:
            return None
        history = self._history(conflict)
        version = history.version_before(history.first_after(conflict))
        saves = between(self._trace.saves, conflict.node, conflict.node + 1)
        seen = [int(v) for v in saves[saves["storage"] == conflict.storage]["version"] if v != conflict.version]
        return min([*seen, *([] if version is None else [version])], default=None)


def find(run: Run, program: Program) -> Iterator[Fault]:
    trace, writes = run.trace, _Writes(run)
    groups: dict[tuple[object, ...], list[Conflict]] = defaultdict(list)
    for conflict in run.notes.conflicts:
        if conflict.kind != "freed" and (first := next(iter(writes.of(conflict, most=1)), None)):
            line = trace.line_at(first.site if first.since is None else trace.site_of(conflict.node))
            groups[conflict.kind, line, first.since is None].append(conflict)
    for conflicts in groups.values():
        yield _fault(run, program, conflicts, writes)


def _fault(run: Run, program: Program, conflicts: list[Conflict], writes: _Writes) -> Fault:
    trace = run.trace
    # A stale conflict is told for the last backward that met it, which may have ended the run; a silent one for the first.
    backward = (conflicts[-1] if conflicts[0].kind == "stale" else conflicts[0]).backward
    conflicts = sorted(conflicts, key=lambda conflict: (conflict.backward != backward, -conflict.node))
    lead = conflicts[0]
    fault = Fault(lead.kind, backward, conflicts=conflicts)
    fault.backward = backward_event(trace, backward)
    fault.raised = lead.kind == "stale" and first_conflict(run, backward) in conflicts[:50]
    saves = [Event(trace.site_of(conflict.node), conflict.node) for conflict in conflicts]
    fault.saved, fault.other_saves = saves[0], by_line(trace, saves)[1:]
    fault.saved_version = writes.saved_version(lead)
    fault.writes = by_line(trace, writes.of(lead))
    fault.names, fault.name_is_from_source = names_of(run, program, lead, saves[0].site, fault.writes[0])
    others = (run.weight_names([conflict.weight]) or conflict.names for conflict in conflicts)
    fault.other_names = [
        name for name in dict.fromkeys(names[0] for names in others if names) if name not in fault.names
    ]
    own = [conflict for conflict in conflicts if conflict.backward == backward]
    fault.carry = find_carry(run, program, [conflict.node for conflict in own], backward)
    if (
        fault.carry
        and fault.writes[0].flags & Wrote.TRACKED
        and fault.carry.loop not in trace.loops_at(fault.backward.site)
    ):
        fault.carry = None  # the whole loop is a part of this backward's forward pass
    fault.cause = fault.carry.cause if fault.carry else _cause(run, lead, fault.writes[0])
    if lead.kind == "silent":
        fault.affected = run.edges.weights_below(node for conflict in own for node in conflict.needed_by)
    return fault


def _cause(run: Run, conflict: Conflict, write: Event) -> Cause:
    if write.since is not None and conflict.route != "numpy":
        return "unknown"
    if write.call == "broadcast_buffers":
        return "broadcast"
    functions = [frame.function for frame in run.trace.stack(write.site) if not frame.user]
    # A framework may call the whole training step as a module, so only a deeper call counts as a forward pass.
    in_forward = _module_depth(run, write.site) > _module_depth(run, backward_event(run.trace, conflict.backward).site)
    if write.flags & Wrote.STEP or (conflict.weight != NONE and not write.flags & Wrote.TRACKED and not in_forward):
        return "step"
    if "_engine_run_backward" in functions:
        return "backward"
    return "forward" if write.flags & Wrote.TRACKED or conflict.slot.startswith("result") else "buffer"


def _module_depth(run: Run, site: int) -> int:
    return sum(frame.function == "Module._call_impl" for frame in run.trace.stack(site))
