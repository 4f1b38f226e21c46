"""Repairs of memory that is shared with NumPy."""

from collections.abc import Iterator

from workbench.repair import splices
from workbench.repair.context import Context
from workbench.repair.edits import Repair
from workbench.repair.operands import refers_to, related_words
from workbench.syntax import variables
from workbench.syntax.code import Spot


def copy_array(context: Context) -> Iterator[Repair]:
    """Copy where the memory comes to be shared: on the way to NumPy, or on the way from it."""
    conflict = context.fault.conflicts[0]
    if conflict.route != "numpy":
        return
    if (spot := context.spot(conflict.exposed)) and variables.called(spot.node) == "numpy":
        if _is_scratch(context, spot):
            yield Repair("copy_array", context.subject, tuple(splices.followed_by(spot.code, spot.node, ".copy()")))
        return
    for saving in reversed(context.program.spots(context.run.trace.site_of(conflict.node))):
        words = related_words(context, saving)
        shared = [
            call
            for call in variables.calls(saving.scope, "from_numpy", "as_tensor")
            if refers_to(call, words)
            or (saving.code.parent[call] is (made := saving.code.statement(call)) and variables.binds(made) & words)
        ]
        if shared and conflict.exposed < 0:
            changes = (splice for call in shared for splice in splices.followed_by(saving.code, call, ".clone()"))
            yield Repair("copy_array", context.subject, tuple(changes))
            return


def _is_scratch(context: Context, spot: Spot) -> bool:
    """Whether the array is taken after the save. One taken earlier may be the very way in which the tensor is filled."""
    written = context.spot(context.fault.writes[0].site)
    saving = context.run.trace.site_of(context.fault.conflicts[0].node)
    met = context.meeting(saving, context.fault.conflicts[0].exposed)
    return bool(written and met and met[1].lineno < met[2].lineno and not context.fault.is_weight)
