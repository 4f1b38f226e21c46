"""A trace together with the indexes that every explanation of it shares."""

from functools import cached_property

from workbench.graph.edges import Edges
from workbench.graph.iterations import Iterations
from workbench.graph.versions import Versions
from workbench.trace.trace import Trace


class Run:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.notes = trace.notes
        self.edges = Edges(trace)
        self.iterations = Iterations(trace)

    @cached_property
    def versions(self) -> Versions:
        return Versions(self.trace, self.edges)

    def weight_names(self, weights: list[int] | tuple[int, ...]) -> list[str]:
        """The names of those that have one, each once."""
        return list(
            dict.fromkeys(name for weight in weights if weight >= 0 and (name := self.notes.weights[weight].name))
        )
