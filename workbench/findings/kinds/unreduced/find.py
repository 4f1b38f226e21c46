"""Finds the parameters for which DistributedDataParallel waited in vain, and the branches that use them."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from workbench.analysis.events import Event, backward_event, moment_event
from workbench.findings.context import Context
from workbench.findings.finding import Finding
from workbench.findings.shared.learning.lines import Statement
from workbench.findings.shared.learning.parts import parts_of
from workbench.source import variables


@dataclass(kw_only=True)
class Unreduced(Finding):
    """`affected` are the parameters, and `backward` is the one that left them out."""

    failed: Event
    use: Statement | None
    """Where a `forward` uses them."""
    branch: Statement | None
    """The `if` on which that hangs."""


def find(context: Context) -> Iterator[Unreduced]:
    failure = context.run.notes.failure
    if failure is None or failure.reason != "unreduced":
        return
    weights = [~node for node in failure.nodes]
    last = context.run.training.backwards["time"][-1:].tolist()
    use = _use(context, weights)
    branch = _branch(use) if use else None
    to_blame = branch or use
    yield Unreduced(
        time=failure.raised.time,
        raised=True,
        names=context.run.weight_names(weights),
        affected=weights,
        backward=backward_event(context.trace, last[0]) if last else None,
        origin=to_blame.cited() if to_blame else None,
        failed=moment_event(failure.raised),
        use=use,
        branch=branch,
    )


def _use(context: Context, weights: list[int]) -> Statement | None:
    """Return a statement of a `forward` that reads the attribute in which the first of the weights lie."""
    words = [word for part in parts_of(context, weights)[:1] for word in re.findall(r"\.([^\W\d]\w*)", part)]
    for word in reversed(words):
        for code in context.program.codes():
            for node in code.nodes:
                is_read = isinstance(node, ast.Attribute) and node.attr == word and variables.root(node) == "self"
                if is_read and getattr(code.scope(node), "name", "") == "forward":
                    return Statement(code, code.statement(node))
    return None


def _branch(use: Statement) -> Statement | None:
    for outer in use.code.enclosing(use.node):
        if outer is use.code.scope(use.node):
            break
        if isinstance(outer, ast.If):
            return Statement(use.code, outer)
    return None
