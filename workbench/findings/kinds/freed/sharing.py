"""Which weights two backwards have in common, and which were stepped between them."""

from typing import NamedTuple

from workbench.analysis.run import Run
from workbench.findings.kinds.freed.find import Freed
from workbench.trace.tables import Rows, between


class Sharing(NamedTuple):
    first: set[int]
    """The weights that the first backward reached."""
    second: set[int]
    shared: set[int]
    """The weights behind the operations that both go through."""
    steps: Rows
    """The updates between the two."""

    @property
    def stepped(self) -> set[int]:
        return set(self.steps["weight"].tolist())


def sharing_of(run: Run, finding: Freed) -> Sharing:
    first_backward = finding.writes[0].time
    return Sharing(
        first=run.weights_reached_by(first_backward),
        second=run.weights_reached_by(finding.time),
        shared=set(run.edges.weights_below(conflict.node for conflict in finding.conflicts)),
        steps=between(run.iterations.steps, first_backward, finding.time),
    )
