"""The graph of one iteration, and the bytes that each module and operation in it saves for backward."""

from functools import cached_property

import numpy as np

from workbench.analysis.modules import ModelPart
from workbench.analysis.run import Run
from workbench.trace.tables import NEVER, NONE, Read, Rows, between


class IterationGraph:
    """Holds the nodes that were made in one iteration, or else before or after the loop, and that were part of a graph."""

    def __init__(self, run: Run, time: int) -> None:
        self._run = run
        self.time = time
        self.start, self.end = run.iterations.bounds_at(time)
        nodes = between(run.trace.nodes, self.start, self.end)
        self.nodes = nodes[nodes["read"] != 0]
        self.node_ids = np.ascontiguousarray(self.nodes["time"])
        self.modules = run.modules.modules_of(self.nodes)
        self.is_read = self.nodes["read"] & Read.SAVES != 0
        """Which of the nodes have their saved tensors in the trace."""

    @cached_property
    def size_of_save(self) -> dict[int, int]:
        """The bytes of the saves that take memory of their own, by their rows.

        These are the first save of each storage, unless that is a parameter's. A view keeps its whole storage alive, so
        that is what counts.
        """
        trace = self._run.trace
        storages = between(trace.storages, self.start, self.end).tolist()
        allocations = {(node, storage): (allocation, nbytes) for node, storage, allocation, nbytes in storages}
        rows = self._saves_of_other_than_parameters()
        saves = trace.saves[rows][["time", "storage", "layout"]].tolist()
        sizes = {}
        counted = set()
        for row, (node, storage, layout) in zip(rows.tolist(), saves, strict=True):
            allocation, nbytes = allocations.get((node, storage), (NONE, trace.notes.layouts[layout].nbytes))
            if not storage or (storage, allocation) not in counted:  # a tensor without a storage shares it with none
                counted.add((storage, allocation))
                sizes[row] = nbytes
        return sizes

    def _saves_of_other_than_parameters(self) -> Rows:
        trace = self._run.trace
        rows = np.arange(*trace.saves["time"].searchsorted((self.start, self.end)))
        is_parameter = np.array([weight.parameter for weight in trace.notes.weights] + [False])
        return rows[~is_parameter[trace.saves["weight"][rows]] & np.isin(trace.saves["time"][rows], self.node_ids)]

    @cached_property
    def saves(self) -> Rows:
        """The rows of the saves that take memory of their own."""
        return np.array(list(self.size_of_save), np.int64)

    @cached_property
    def save_sizes(self) -> Rows:
        """The bytes of each of `saves`."""
        return np.array(list(self.size_of_save.values()), np.int64)

    @cached_property
    def node_sizes(self) -> Rows:
        """The bytes that each node is the first to save."""
        sizes = np.zeros(len(self.nodes), np.int64)
        np.add.at(sizes, self.node_ids.searchsorted(self._run.trace.saves["time"][self.saves]), self.save_sizes)
        return sizes

    def saved_bytes(self, module: ModelPart) -> int | None:
        """Return what a module saves with its children, or None if some of their saved tensors were not read."""
        inside = module.contains(self.modules)
        return int(self.node_sizes[inside].sum()) if self.is_read[inside].all() else None


def last_read_graph(run: Run) -> IterationGraph:
    """Return the last iteration whose saved tensors were all read, or else the one in which most were."""
    trace, iterations = run.trace, run.iterations
    nodes = trace.nodes[(trace.nodes["read"] != 0) & (trace.nodes["site"] != NONE)]
    starts = iterations.starts
    in_loop = between(nodes, int(starts[0]) if len(starts) else NEVER, iterations.end)
    if not len(in_loop):
        return IterationGraph(run, int(nodes["time"][-1]) if len(nodes) else trace.notes.start)
    positions = starts.searchsorted(in_loop["time"], "right") - 1
    made = np.bincount(positions)
    read = np.bincount(positions, in_loop["read"] & Read.SAVES != 0)
    complete = np.flatnonzero((made > 0) & (read == made))
    position = complete[-1] if len(complete) else read.argmax()
    return IterationGraph(run, int(starts[position]))
