"""Folds the autograd graph into a grid of source lines by iterations.

The whole graph is a hairball, and too large for networkx, so it is folded with NumPy first. What is left, a node for
each line in each iteration, is a networkx graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import networkx as nx
import numpy as np

from workbench.analysis.run import Run
from workbench.explorer.graph.states import History, NodeTimes, SaveState, history, positions_in
from workbench.explorer.timeline import Limits, Timeline
from workbench.trace.tables import NEVER, NONE, Ints, Read, Rows

MAX_ROWS = 60
_MAX_LINKS = 8_000

Line = tuple[int, int]
"""A source and a line in it."""
UNKNOWN: Line = (-1, 0)
OTHERS: Line = (-1, 1)


@dataclass(slots=True)
class Cell:
    """What one line did in one column."""

    nodes: int = 0
    writes: int = 0
    conflicts: int = 0
    read: int = 0
    """How many of the nodes have their saved tensors in the trace."""
    states: History = field(default_factory=list)


class Grid:
    """A cell's number is `row * columns + column`. The edges of `graph` join cells in the direction of the forward pass."""

    def __init__(self, run: Run, important: Sequence[tuple[int, int]], limits: Limits) -> None:
        """`important` are the sites and times of findings, which are never folded away."""
        trace = run.trace
        self.run = run
        self.nodes = _relevant_nodes(run)
        self.node_ids = np.ascontiguousarray(self.nodes["time"])
        self.node_times = NodeTimes(run)
        important_times = [time for _, time in important]
        earliest = min([*important_times, *self.node_ids[:1].tolist()], default=NEVER)
        self.timeline = Timeline(run, important_times, earliest < run.notes.start, limits)
        self.width = len(self.timeline.columns)

        writes = _recent_or_important(run, trace.writes, important_times)
        self._writes = writes[writes["site"] != NONE]
        self._backwards = _recent_or_important(run, trace.backwards, important_times)
        self.rows, self._row_of_site = self._find_rows({trace.line_at(site) for site, _ in important})
        self.cell_of_node = self.cell_of(self.nodes["site"], self.node_ids)
        self.cells = self._find_cells()
        self.graph = nx.DiGraph()
        self.graph.add_nodes_from(self.cells)
        self.graph.add_edges_from(self._find_links())

    def cell_of(self, sites: Rows, times: Rows) -> Ints:
        return self._row_of_site[sites] * self.width + self.timeline.column_of(times)

    def cells_of_nodes(self, nodes: Sequence[int]) -> list[int]:
        """Return the cells of those of the nodes that are in the grid."""
        positions, is_there = positions_in(self.node_ids, np.array(nodes, np.int64))
        return self.cell_of_node[positions[is_there]].tolist()

    def path(self, sources: set[int], target: int) -> set[int]:
        """Return the cells on the ways from some cells to another."""
        if target not in self.graph:
            return sources
        layers = nx.bfs_layers(self.graph, [source for source in sources if source in self.graph])
        downstream = {cell for layer in layers for cell in layer}
        return sources | {target} | (downstream & nx.ancestors(self.graph, target))

    def _find_rows(self, important: set[Line | None]) -> tuple[list[Line], Ints]:
        """Return the lines that get a row, and the row of each site. The last entry is for an unknown site."""
        trace = self.run.trace
        sites = [*range(len(trace.notes.sites)), NONE]
        line_of_site = [trace.line_at(site) or UNKNOWN for site in sites]
        lines = sorted(set(line_of_site))
        numbers = {line: number for number, line in enumerate(lines)}
        number_of_site = np.array([numbers[line] for line in line_of_site])

        tables = (self.nodes, self._writes, self._backwards)
        times = np.concatenate([rows["time"] for rows in tables])
        at_lines = number_of_site[np.concatenate([rows["site"] for rows in tables])]
        counts = np.bincount(at_lines, minlength=len(lines))
        with_writes_or_backwards = set(at_lines[len(self.nodes) :].tolist())

        def importance(number: int) -> tuple[bool, bool, int]:
            return lines[number] in important, number in with_writes_or_backwards, counts[number]

        ranked = sorted(np.flatnonzero(counts).tolist(), key=importance, reverse=True)
        kept = set(ranked[:MAX_ROWS])
        rows = [lines[number] for number in self._in_running_order(times, at_lines, len(lines)) if number in kept]
        if len(ranked) > MAX_ROWS:
            rows.append(OTHERS)
        row_of_line = {line: row for row, line in enumerate(rows)}
        last_row = max(len(rows) - 1, 0)
        return rows, np.array([row_of_line.get(line, last_row) for line in line_of_site])

    def _in_running_order(self, times: Ints, lines: Ints, line_count: int) -> list[int]:
        """Return the lines, each behind the one that came before it in the first column that ran it."""
        first_times = np.full((self.width, line_count), NEVER)
        np.minimum.at(first_times.reshape(-1), self.timeline.column_of(times) * line_count + lines, times)
        has_run = first_times < NEVER
        order: list[int] = []
        for column in np.unique(has_run.argmax(axis=0)):
            ran = np.argsort(first_times[column], kind="stable")[: has_run[column].sum()].tolist()
            position = next((order.index(line) for line in ran if line in order), len(order))
            for line in ran:
                if line in order:
                    position = max(position, order.index(line) + 1)
                else:
                    order.insert(position, line)
                    position += 1
        return order

    def _find_cells(self) -> dict[int, Cell]:
        nodes, writes, backwards = self.nodes, self._writes, self._backwards
        changed, reached = self.node_times.of(self.node_ids)
        write_cells = self.cell_of(writes["site"], writes["time"])
        backward_cells = self.cell_of(backwards["site"], backwards["time"])
        used = np.unique(np.concatenate([self.cell_of_node, write_cells, backward_cells]))

        def first_moments(cells: Ints, times: Ints) -> list[int]:
            earliest = np.full(len(used), NEVER)
            np.minimum.at(earliest, used.searchsorted(cells), times)
            return self.timeline.moment_of(earliest).tolist()

        def totals(cells: Ints, amounts: Rows | None = None) -> list[int]:
            return np.bincount(used.searchsorted(cells), amounts, len(used)).astype(np.int64).tolist()

        moments = {  # each state overrides those before it
            SaveState.WRITE: first_moments(write_cells, writes["time"]),
            SaveState.BACKWARD: first_moments(backward_cells, backwards["time"]),
            SaveState.FINE: first_moments(self.cell_of_node, self.node_ids),
            SaveState.FREED: first_moments(self.cell_of_node, np.where(nodes["freed"] > 0, nodes["freed"], NEVER)),
            SaveState.CHANGED: first_moments(self.cell_of_node, changed),
            SaveState.FAILED: first_moments(
                backward_cells, np.where(backwards["failed"] == 1, backwards["time"], NEVER)
            ),
            SaveState.REACHED: first_moments(self.cell_of_node, reached),
        }
        never = len(self.timeline.ends)
        histories = [history(never, *zip(row, moments, strict=True)) for row in zip(*moments.values(), strict=True)]
        node_counts = totals(self.cell_of_node)
        write_counts = totals(write_cells, writes["count"])
        conflict_counts = totals(self.cell_of_node, reached < NEVER)
        read_counts = totals(self.cell_of_node, nodes["read"] & Read.SAVES != 0)
        cells = map(Cell, node_counts, write_counts, conflict_counts, read_counts, histories)
        return dict(zip(used.tolist(), cells, strict=True))

    def _find_links(self) -> list[tuple[int, int]]:
        """Return the pairs of cells that an edge joins, or that lead from a loss to its backward."""
        edges, backwards = self.run.trace.edges, self._backwards
        edges = edges[edges["input"] > 0]
        consumers, has_consumer = positions_in(self.node_ids, edges["time"])
        producers, has_producer = positions_in(self.node_ids, edges["input"])
        is_inside = has_consumer & has_producer
        roots, has_root = positions_in(self.node_ids, backwards["root"])
        backward_cells = self.cell_of(backwards["site"], backwards["time"])
        sources = self.cell_of_node[np.concatenate([producers[is_inside], roots[has_root]])]
        targets = np.concatenate([self.cell_of_node[consumers[is_inside]], backward_cells[has_root]])

        size = max(len(self.rows), 1) * self.width
        pairs = np.unique((sources * size + targets)[sources != targets])
        sources, targets = np.divmod(pairs, size)
        if len(pairs) > _MAX_LINKS:  # first to go are the shortcuts within one iteration
            leaps = np.where(sources % self.width == targets % self.width, abs(sources - targets), 0)
            kept = np.argsort(leaps, kind="stable")[:_MAX_LINKS]
            sources, targets = sources[kept], targets[kept]
        return list(zip(sources.tolist(), targets.tolist(), strict=True))


def _recent_or_important(run: Run, rows: Rows, important_times: list[int]) -> Rows:
    return rows[(rows["time"] >= run.notes.start) | np.isin(rows["time"], important_times)]


def _relevant_nodes(run: Run) -> Rows:
    """Return this recording's nodes, and those of earlier ones that it went on from."""
    trace, start = run.trace, run.notes.start
    inputs = trace.edges["input"][trace.edges["time"] >= start]
    roots = trace.backwards["root"][trace.backwards["time"] >= start]
    entries = np.concatenate([inputs, roots])
    entries = np.unique(entries[(entries > 0) & (entries < start)])
    older_ids = np.fromiter(run.edges.below(entries.tolist()), np.int64)

    split = int(trace.node_ids.searchsorted(start))
    older, own = trace.nodes[:split], trace.nodes[split:]
    # A sequence number that no call of ours accounts for, and that no graph led to, may never have been a node.
    is_doubtful = (own["site"] == NONE) & (own["operation"] == NONE)
    if is_doubtful.any():
        own = own[~is_doubtful]
    if not len(older_ids):
        return own
    return np.concatenate([older[np.isin(older["time"], older_ids)], own])
