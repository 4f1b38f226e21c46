"""The repair for buffers that DistributedDataParallel overwrites between two forward passes."""

import re
from collections.abc import Iterator

from workbench.repair import splices
from workbench.repair.context import Context
from workbench.repair.edits import Repair
from workbench.syntax import variables


def without_broadcast(context: Context) -> Iterator[Repair]:
    version = tuple(map(int, re.findall(r"\d+", context.run.notes.torch_version)[:2]))
    option = "forward_sync_buffers" if version >= (2, 13) else "broadcast_buffers"
    for code in context.program.codes():
        if calls := variables.calls(code.tree, "DistributedDataParallel", "DDP"):
            changes = (splices.with_keyword(code, call, option, "False") for call in calls)
            yield Repair("no_broadcast", "", tuple(changes))
            return
