"""From a fault to edits of the user's source. Where no way is sure of its edit there is none: a wrong one is worse."""

from collections.abc import Sequence
from dataclasses import replace

from workbench.diagnose.fault import Fault
from workbench.graph.run import Run
from workbench.repair.context import Context, Way
from workbench.repair.edits import Repair
from workbench.repair.splices import NoRoom
from workbench.repair.ways import (
    arrays,
    copies,
    custom,
    detach,
    distributed,
    guards,
    in_place,
    leaves,
    order,
    recompute,
    resets,
    retain,
    state,
)
from workbench.syntax.code import Program

_MOST_REPAIRS = 3
_OUT_OF_PLACE: list[Way] = [in_place.without_inplace_flag, in_place.out_of_place]
_COPIES: list[Way] = [arrays.copy_array, copies.clone_at_save, custom.save_for_backward]

_BY_CAUSE: dict[str, list[Way]] = {
    "forward": [*_OUT_OF_PLACE, *_COPIES],
    "backward": _OUT_OF_PLACE,
    "buffer": [*_COPIES, in_place.out_of_place],
    "step": [order.reorder, copies.clone_at_save],
    "state": [state.detach_state, state.restart_state],
    "stored": [detach.detach_stored],
    "collected": [resets.reset, detach.detach_stored],
    "total": [resets.reset],
    "reused": [recompute.without_cache, detach.detach_constant, recompute.inside_the_loop],
    "early": [recompute.after_the_step, state.detach_state],
    "shared": [retain.share_the_graph, recompute.after_first_step],
    "broadcast": [distributed.without_broadcast, copies.clone_at_save],
}
_COPYING_IS_RIGHT = {"forward", "buffer", "step", "deferred"}


def find_repairs(run: Run, program: Program, faults: Sequence[Fault]) -> list[list[Repair]]:
    """For each fault its repairs, best first."""
    found = [_repairs(Context(run, program, fault)) for fault in faults]
    # One fault hides the next, so the leading repair also takes care of the others that the same run showed.
    others = [
        repairs[0]
        for fault, repairs in zip(faults[1:], found[1:], strict=True)
        if repairs and _belongs_with(fault, faults[0])
    ]
    for position, repair in enumerate(found[0] if found else ()):
        for other in others:
            if (joined := repair.plus(other.splices)).edits() and (position == 0 or other.action == repair.action):
                found[0][position] = repair = replace(joined, also_repairs=repair.also_repairs + 1)
    return found


def _belongs_with(fault: Fault, lead: Fault) -> bool:
    return fault.kind == lead.kind and (fault.time == lead.time or fault.kind in ("leak", "silent"))


def _repairs(context: Context) -> list[Repair]:
    repairs = [repair for way in _ways(context) for repair in _attempt(way, context)]
    if not repairs and context.fault.kind != "freed" and context.fault.cause in _COPYING_IS_RIGHT:
        repairs = _attempt(copies.keep_copies, context)
    repairs.sort(key=lambda repair: bool(repair.loses))
    return list({tuple(repair.edits()): repair for repair in reversed(repairs)}.values())[::-1][:_MOST_REPAIRS]


def _attempt(way: Way, context: Context) -> list[Repair]:
    try:
        return [repair for repair in way(context) if repair.edits()]
    except NoRoom:
        return []


def _ways(context: Context) -> list[Way]:
    fault = context.fault
    if fault.kind == "nan":
        return [guards.guard]
    if fault.kind == "leak":
        return [detach.detach_logged, detach.no_grad_loop]
    if fault.refusal and fault.writes:
        copying: list[Way] = [in_place.without_inplace_flag, in_place.clone_before_write]
        if not fault.refusal.reason.startswith("leaf"):
            return copying
        in_forward = leaves.is_in_forward(context, context.spot(fault.refusal.site))
        return [leaves.plain_buffer, *(copying if in_forward else [leaves.under_no_grad])]
    if fault.conflicts and fault.conflicts[0].route == "checkpoint" and not fault.carry:
        return [order.reorder]  # a copy or a new tensor would be read again by the recomputation, changed as it is
    return _BY_CAUSE.get(fault.cause, [])
