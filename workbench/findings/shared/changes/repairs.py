"""Chooses the strategies for a changed tensor by the occasion of the write."""

from collections.abc import Iterator, Sequence

from workbench.findings.context import Context
from workbench.findings.kind import Strategy
from workbench.findings.repair import Repair
from workbench.findings.shared.carry import repairs as carry_repairs
from workbench.findings.shared.carry.carry import Pattern
from workbench.findings.shared.changes import copies, distributed, new_tensor, order
from workbench.findings.shared.changes.finding import Changed, Occasion


def strategies(context: Context, finding: Changed, copying: Sequence[Strategy[Changed]]) -> Sequence[Strategy[Changed]]:
    """`copying` are the strategies that give backward a copy of its own."""
    if finding.carry:
        return carry_repairs.strategies(context, finding)
    if finding.conflict.route == "checkpoint":
        return [order.reorder]  # a copy or a new tensor would be read again by the recomputation, changed as it is
    out_of_place = [new_tensor.without_flag, new_tensor.out_of_place]
    # If another name sees the write, only a copy leaves the program computing what it did.
    in_forward = (
        [*copying, *out_of_place] if new_tensor.is_seen_by_others(context, finding) else [*out_of_place, *copying]
    )
    by_occasion: dict[Occasion, Sequence[Strategy[Changed]]] = {
        Occasion.FORWARD: in_forward,
        Occasion.BACKWARD: out_of_place,
        Occasion.REFILL: [*copying, new_tensor.out_of_place],
        Occasion.STEP: [order.reorder, copies.clone_at_save],
        Occasion.BROADCAST: [distributed.without_broadcast, copies.clone_at_save],
        Occasion.UNKNOWN: [],
    }
    return by_occasion[finding.occasion]


def last_resort(context: Context, finding: Changed) -> Iterator[Repair]:
    if finding.carry:
        copying_is_right = finding.carry.pattern is Pattern.DEFERRED
    else:
        copying_is_right = finding.occasion in (Occasion.FORWARD, Occasion.REFILL, Occasion.STEP)
    if copying_is_right:
        yield from copies.keep_copies(context, finding)
