"""The single operations behind one cell of the grid. An edge leads to a node from each of its `next_functions`."""

import numpy as np

from workbench.analysis.modules import ModelPart
from workbench.explorer.graph.grid import OTHERS, UNKNOWN, Grid, Line
from workbench.explorer.graph.states import History, SaveState, StateChange, history, positions_in
from workbench.explorer.scene import addresses
from workbench.explorer.scene.levels import MAX_INPUTS, PAGE, Box, Boxes, BoxKind, Level, Link, page_of
from workbench.explorer.timeline import Part
from workbench.findings.phrases import Phrases
from workbench.trace.tables import NEVER, Rows

_SPECIAL_ROWS = {UNKNOWN: "not seen being made", OTHERS: "other lines"}


def row_texts(phrases: Phrases, line: Line) -> tuple[str, str]:
    """Return the place and the code of a row of the grid."""
    if line in _SPECIAL_ROWS:
        return "", _SPECIAL_ROWS[line]
    return phrases.line(*line), phrases.code(*line)


class LineLevels:
    def __init__(self, grid: Grid, phrases: Phrases, boxes: Boxes) -> None:
        self._grid = grid
        self._phrases = phrases
        self._boxes = boxes

    def address_of(self, cell: int) -> str:
        row, column = divmod(cell, self._grid.width)
        return addresses.of_row(self._grid.rows[row]) + str(self._grid.timeline.columns[column].start)

    def cell_at(self, line: Line, time: int) -> int | None:
        if line not in self._grid.rows:
            return None
        return self._grid.rows.index(line) * self._grid.width + int(self._grid.timeline.column_of(np.array(time)))

    def level(self, cell: int, wanted_page: int | None) -> Level:
        """Return a page of a cell's operations: unless told, the one with a finding's or else the newest conflict."""
        grid = self._grid
        nodes = grid.nodes[grid.cell_of_node == cell]
        important = self._important(nodes)
        page, pages = page_of(len(nodes), wanted_page, important)
        place, code = row_texts(self._phrases, grid.rows[cell // grid.width])
        address = self.address_of(cell)
        level = Level(address, [Link(f"{place}  {code}".strip(), address)], self._caption(cell), page, pages)

        shown = nodes[page * PAGE : (page + 1) * PAGE]
        modules = self._modules_of(shown)
        boxes = {int(node["time"]): self._operation(node, module) for node, module in zip(shown, modules, strict=True)}
        edges = []
        for node, module in zip(shown["time"].tolist(), modules, strict=True):
            for below in grid.run.edges.inputs(node):
                if below not in boxes and len(boxes) < PAGE + MAX_INPUTS:
                    boxes[below] = self._input(below, module)
                if below in boxes:
                    edges.append((str(below), str(node)))
        level.arrange(list(boxes.values()), edges)
        if len(shown):
            level.chosen = str(nodes["time"][important] if important // PAGE == page else shown["time"][0])
        level.read_twin = self._read_twin(cell)
        return level

    def _read_twin(self, cell: int) -> Link | None:
        cells = self._grid.cells
        row_start = cell - cell % self._grid.width
        row = [other for other in range(row_start, row_start + self._grid.width) if other in cells]
        read = [other for other in row if 0 < cells[other].read == cells[other].nodes]
        if not read or cell in read:
            return None
        nearest = min(read, key=lambda other: abs(other - cell))
        when = self._caption(nearest) or "another part of the run"
        return Link(f"Show {when}, where they were read", self.address_of(nearest))

    def _important(self, nodes: Rows) -> int:
        """Return the position of the operation to show first."""
        _, reached = self._grid.node_times.of(nodes["time"])
        of_findings = np.isin(nodes["time"], [node for node in self._boxes.finding_nodes if node is not None])
        for candidates in (of_findings, reached < NEVER):
            if candidates.any():
                return int(np.flatnonzero(candidates)[-1])
        with_saves = np.isin(nodes["time"][:PAGE], self._grid.run.trace.saves["time"])
        return int(with_saves.argmax()) if with_saves.any() else 0

    def _caption(self, cell: int) -> str:
        column = self._grid.timeline.columns[cell % self._grid.width]
        if column.part is not Part.ITERATIONS:
            return ""
        return (
            f"iteration {column.first}" if column.first == column.last else f"iterations {column.first}–{column.last}"
        )

    def _modules_of(self, nodes: Rows) -> list[ModelPart]:
        tree = self._grid.run.modules
        return [tree.modules[number] for number in tree.modules_of(nodes).tolist()]

    def _operation(self, node: Rows, module: ModelPart) -> Box:
        box = self._boxes.operation(node, module, {})
        box.states = self._life(node)
        return box

    def _life(self, node: Rows) -> History:
        timeline = self._grid.timeline
        changed, reached = self._grid.node_times.of(node["time"])
        moments = timeline.moment_of(np.array([node["time"], node["freed"] or NEVER, changed, reached])).tolist()
        states = (SaveState.FINE, SaveState.FREED, SaveState.CHANGED, SaveState.REACHED)
        return history(len(timeline.ends), *zip(moments, states, strict=True))

    def _input(self, node: int, consumers_module: ModelPart) -> Box:
        """Return the box for an input that is not among the page's own operations."""
        if node < 0:
            return self._boxes.leaf(node, consumers_module)
        positions, is_there = positions_in(self._grid.node_ids, np.array([node]))
        if not is_there[0]:
            return Box(str(node), BoxKind.OUTSIDE, "not kept", [StateChange(0, SaveState.LEAF)])
        rows = self._grid.nodes[positions]
        box = self._operation(rows[0], self._modules_of(rows)[0])
        box.kind = BoxKind.OUTSIDE
        box.opens = self.address_of(int(self._grid.cell_of_node[positions[0]]))
        return box
