"""The repairs are those of any changed tensor. An error whose tensor was not seen has none."""

from collections.abc import Iterator, Sequence
from typing import Any

from workbench.findings.context import Context
from workbench.findings.finding import Finding
from workbench.findings.kind import Strategy
from workbench.findings.repair import Repair
from workbench.findings.shared.changes import copies, repairs
from workbench.findings.shared.changes.finding import Changed


def strategies(context: Context, finding: Finding) -> Sequence[Strategy[Any]]:
    return repairs.strategies(context, finding, [copies.clone_at_save]) if isinstance(finding, Changed) else []


def last_resort(context: Context, finding: Finding) -> Iterator[Repair]:
    if isinstance(finding, Changed):
        yield from repairs.last_resort(context, finding)
