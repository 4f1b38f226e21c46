"""The repair for buffers that DistributedDataParallel overwrites between two forward passes."""

import re
from collections.abc import Iterator

from workbench.findings.context import Context
from workbench.findings.repair import Repair
from workbench.findings.shared.changes.finding import Changed
from workbench.source import rewrite


def without_broadcast(context: Context, finding: Changed) -> Iterator[Repair]:
    version = tuple(map(int, re.findall(r"\d+", context.run.notes.torch_version)[:2]))
    option = "forward_sync_buffers" if version >= (2, 13) else "broadcast_buffers"
    for code in context.program.codes():
        if calls := context.program.calls_to(code, "DistributedDataParallel"):
            yield Repair(
                "Stop broadcasting the buffers before each forward pass.",
                "Each rank then keeps buffers of its own, such as running statistics. Gradients are averaged as before.",
                [rewrite.set_keyword(code, call, option, "False") for call in calls],
            )
            return
