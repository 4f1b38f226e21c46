"""What the repairs of a carried graph share: the containers around a tensor, and what a cut does to the gradients."""

import re
from dataclasses import replace

from workbench.repair.context import Context
from workbench.repair.edits import Repair
from workbench.repair.ways.retain import without_retain_graph
from workbench.trace.records import Holder

Steps = tuple[tuple[str, str], ...]
_SEQUENCES = ("tuple", "list")


def split_holder(holder: Holder) -> tuple[str, Steps]:
    """The name of the whole state, and the containers between that and one tensor."""
    end = len(holder.steps)
    while end and holder.steps[end - 1][1] in _SEQUENCES:
        end -= 1
    name = Holder(holder.root, holder.steps[:end]).name
    return re.sub(r"\.(\d+)\b", r"[\1]", name), holder.steps[end:]


def mapped_over(text: str, steps: Steps, template: str, depth: int = 0) -> str | None:
    """An expression that applies a template to each tensor in a value whose containers are those of `steps`."""
    if not steps:
        return template.format(text)
    part, kind = ("part", "item", "entry")[min(depth, 2)], steps[0][1]
    inner = mapped_over(part, steps[1:], template, depth + 1)
    if inner is None or depth > 2:
        return None
    if kind == "dict":
        each = f"{{key: {inner} if hasattr({part}, 'detach') else {part} for key, {part} in {text}.items()}}"
        return each if len(steps) == 1 else None
    return {"tuple": f"tuple({inner} for {part} in {text})", "list": f"[{inner} for {part} in {text}]"}.get(kind)


def with_effect(context: Context, repair: Repair) -> Repair:
    """Work out from the graph which parameters the cut leaves with less gradient, and which with none."""
    run, carry = context.run, context.fault.carry
    row = run.trace.backward(context.fault.time)
    assert carry is not None and row is not None
    cut = set(carry.crossings)
    # An edit at the store also cuts what the same two lines pass between them within one iteration.
    lines = {tuple(map(run.trace.site_of, edge)) for edge in cut} if repair.action == "detach_stored" else set()
    behind = set(run.edges.weights_below(old for _, old in cut))
    reached, stack = {int(row["root"])}, [int(row["root"])]
    while stack:
        node = stack.pop()
        fresh = [below for below in run.edges.inputs(node) if below not in reached and (node, below) not in cut]
        if lines:
            fresh = [below for below in fresh if (run.trace.site_of(node), run.trace.site_of(below)) not in lines]
        reached.update(fresh)
        stack += fresh
    lost = [weight for weight in behind if ~weight not in reached]
    if not any(node < 0 for node in reached):
        return replace(repair, splices=())  # nothing would be left to train
    repair = replace(
        repair, loses=tuple(sorted(run.weight_names(lost))), weakens=tuple(sorted(run.weight_names(list(behind))))
    )
    return without_retain_graph(context, repair)
