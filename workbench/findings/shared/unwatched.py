"""What the cards share that are made after an unwatched failure, when only the graph and the variables are left."""

from itertools import takewhile

from workbench.analysis.run import Run
from workbench.findings.card import Row
from workbench.findings.words import named
from workbench.trace.records import Holder

_CONTAINERS = ("list", "tuple", "deque", "window")


def holders_of(run: Run, node: int, except_node: int | None = None) -> list[str]:
    """Return the names whose graphs include a node. `except_node` serves to leave out the loss itself.

    Attributes and containers come first, since they outlast an iteration. Then come those nearest to the node.
    """
    above = run.edges.above([node]) - {except_node}
    holders = [(held, holder) for snapshot in run.notes.snapshots for held, holder in snapshot.holders if held in above]
    holders.sort(key=lambda each: (not each[1].steps, each[0]))
    return list(dict.fromkeys(whole_name(holder) for _, holder in holders))


def whole_name(holder: Holder) -> str:
    """Return `model.hidden` for `model.hidden[0]`, and `memory` for `memory[3].state`."""
    steps = takewhile(lambda step: step[1] not in _CONTAINERS, holder.steps)
    return Holder(holder.root, tuple(steps)).name


def unseen_row(label: str, remark: str) -> Row:
    return Row(label, "", "not seen", "", remark)


def holder_rows(holders: list[str]) -> list[Row]:
    if not holders:
        return []
    verb = "holds" if len(holders) == 1 else "hold"
    return [Row("held", "", "now", "", f"{named(holders)} still {verb} a graph with that operation in it")]
