"""A trace together with the indexes that every explanation of it shares."""

from workbench.graph.edges import Edges
from workbench.graph.iterations import Iterations
from workbench.trace.trace import Trace


class Run:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.notes = trace.notes
        self.edges = Edges(trace)
        self.iterations = Iterations(trace)

    def weight_names(self, weights: list[int] | tuple[int, ...]) -> list[str]:
        """The names of those that have one, each once."""
        return list(
            dict.fromkeys(name for weight in weights if weight >= 0 and (name := self.notes.weights[weight].name))
        )
