"""A backward, from the moment that the engine is entered until it returns."""

from dataclasses import dataclass, field

from workbench.capture.checks.conflicts import Reach
from workbench.capture.checks.nonfinite import NodeWatch
from workbench.capture.compat import Node
from workbench.capture.live.nodes import Leaf
from workbench.capture.program.stacks import Place
from workbench.trace.records import Conflict


@dataclass(slots=True)
class Running:
    """Do not keep one: it holds the graph."""

    place: Place
    roots: list[Node]
    retained: bool
    differentiable: bool
    reach: Reach
    leaves: list[Leaf]
    outer: "Running | None"
    watch: NodeWatch | None = None
    silent: list[Conflict] = field(default_factory=list)
    freed_before: set[int] = field(default_factory=set)
