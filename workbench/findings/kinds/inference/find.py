"""Finds the operation that met a tensor from inference mode, and where that tensor was made."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from workbench.analysis.events import Event, moment_event
from workbench.findings.context import Context
from workbench.findings.finding import CitedLine, Finding, cited
from workbench.findings.shared.learning.grad_mode import Switch, all_switches
from workbench.findings.shared.learning.lines import Statement, assignments_to
from workbench.source import variables
from workbench.source.code import Function


@dataclass(kw_only=True)
class FromInference(Finding):
    failed: Event
    made: Statement | None
    switch: Switch | None
    """The inference mode in which the tensor was made."""


def find(context: Context) -> Iterator[FromInference]:
    failure = context.run.notes.failure
    if failure is None or failure.reason != "inference":
        return
    switches = [switch for switch in all_switches(context) if switch.name == "inference_mode"]
    words = [re.findall(r"[^\W\d]\w*", name)[-1] for name in failure.names]
    candidates = [statement for word in words for statement in assignments_to(context, word)]
    pairs = [(made, switch) for made in candidates for switch in switches if _runs_under(made, switch)]
    made, switch = pairs[0] if pairs else (None, switches[0] if len(switches) == 1 else None)
    failed = moment_event(failure.raised)
    yield FromInference(
        time=failed.time,
        raised=True,
        names=list(failure.names),
        origin=CitedLine(*switch.line, 0) if switch else cited(context.trace, failed),
        failed=failed,
        made=made,
        switch=switch,
    )


def _runs_under(made: Statement, switch: Switch) -> bool:
    """Return whether a statement stands in the block or function of a switch, or calls that function."""
    if switch.statement in made.code.enclosing(made.node):
        return True
    return isinstance(switch.statement, Function) and bool(variables.calls(made.node, switch.statement.name))
