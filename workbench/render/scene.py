"""What the explorer shows, as data for the browser. Times become moments: positions in the list that one steps through."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.diagnose.fault import Fault
from workbench.graph import drift
from workbench.graph.edges import weight_of
from workbench.graph.grid import OTHERS, UNKNOWN, Grid, Line
from workbench.graph.operations import operations_of, pages_of
from workbench.graph.run import Run
from workbench.graph.timeline import Column
from workbench.render.card import Answer, Card, plain
from workbench.render.text import MOST_CARDS
from workbench.render.wording.phrases import Phrases
from workbench.trace.tables import FIRST_TIME, NEVER, NONE, Read

Json = dict[str, Any]

_COLUMN_NAMES = {"earlier": "earlier", "before": "before", "after": "after", "whole": "this run"}
_OFFLINE_NODES = 4_000


class Scene:
    def __init__(self, run: Run, faults: Sequence[Fault], answer: Answer, most_columns: int) -> None:
        self._run = run
        self._phrases = Phrases(run)
        self._faults = list(zip(faults[:MOST_CARDS], answer.cards, strict=False))
        self._grid = Grid(run, [event for fault, _ in self._faults for event in _events(run, fault)], most_columns)
        self._width = len(self._grid.timeline.columns)

    def grid(self) -> Json:
        """All that the still picture needs."""
        grid, timeline = self._grid, self._grid.timeline
        return {
            "columns": [
                self._column(column, int(end)) for column, end in zip(timeline.columns, timeline.ends, strict=True)
            ],
            "moments": timeline.moments,
            "rows": [self._row(line) for line in grid.rows],
            "cells": {str(cell): data for cell, data in grid.graph.nodes(data=True)},
            "links": list(grid.graph.edges),
            "findings": [self._finding(fault, card) for fault, card in self._faults],
        }

    def overview(self) -> Json:
        grid = self._grid
        return self.grid() | {
            "rows": self._searchable_rows(),
            "weights": [vars(series) for series in drift.weight_series(grid)],
            "carried": [vars(series) for series in drift.carried_series(grid)],
            "oldest": drift.oldest_reached(grid),
        }

    def with_operations(self) -> Json:
        """For a page with no kernel to ask: the operations of the findings' cells, and of as many others as fit."""
        scene = self.overview()
        faulty = {cell for finding in scene["findings"] for cell in finding["path"]}
        cells = [cell for cell, data in self._grid.graph.nodes(data=True) if "nodes" in data]
        scene["operations"], room = {}, _OFFLINE_NODES
        for cell in sorted(cells, key=lambda cell: (cell not in faulty, min(cell % self._width, ~cell % self._width))):
            if room > 0:
                page = scene["operations"][cell] = self.operations(cell)
                room -= len(page["nodes"])
        return scene

    def _column(self, column: Column, end: int) -> Json:
        numbers = str(column.first) if column.first == column.last else f"{column.first}–{column.last}"
        is_iteration = column.kind == "iteration"
        return {
            "label": _COLUMN_NAMES.get(column.kind, numbers),
            "range": [column.first, column.last] if is_iteration else None,
            "counters": self._run.iterations.counters_at(column.start, end) if is_iteration else "",
        }

    def _row(self, line: Line) -> Json:
        if special := {UNKNOWN: "not seen being made", OTHERS: "other lines"}.get(line):
            return {"place": "", "code": special}
        return {"place": self._phrases.line(*line), "code": self._run.trace.code(*line).strip()[:200]}

    def _searchable_rows(self) -> list[Json]:
        trace, grid = self._run.trace, self._grid
        words = len(trace.notes.words) + 1
        pairs = np.unique(grid.cells // self._width * words + grid.nodes["operation"] + 1)
        saves = trace.saves[trace.saves["weight"] != NONE]
        index, real = grid.index_of(saves["time"])
        weights = np.unique(grid.cells[index[real]] // self._width << 32 | saves["weight"][real])
        rows = []
        for row, line in enumerate(grid.rows):
            rows.append(self._row(line) | {
                "operations": [trace.word(pair % words - 1) for pair in pairs[pairs // words == row].tolist() if pair % words],
                "names": self._run.weight_names((weights[weights >> 32 == row] & 0xFFFFFFFF).tolist()),
            })  # fmt: skip
        return rows

    def _cells(self, events: Sequence[tuple[int, int]]) -> list[int]:
        sites, times = np.array(events, np.int64).reshape(-1, 2).T
        return self._grid.cell_of(sites, times).tolist()

    def _finding(self, fault: Fault, card: Card) -> Json:
        trace, grid = self._run.trace, self._grid
        nodes = [c.node for c in fault.conflicts if c.backward == fault.time] or [e.time for e in [fault.saved] if e]
        nodes += fault.growth.held if fault.growth else []
        index, real = grid.index_of(np.array(nodes, np.int64))
        sources = set(grid.cells[index[real]].tolist())
        end = self._cells([(fault.backward.site, fault.backward.time)]) if fault.backward else []
        carry = None
        if fault.carry:
            consumer, producer = fault.carry.crossings[0]
            ends = self._cells([(trace.site_of(node), node) for node in (producer, consumer)])
            carry = {"from": ends[0], "to": ends[1], "name": fault.carry.name}
        first_write = fault.writes[0].time if fault.writes and fault.kind != "refused" else fault.time
        moments = grid.timeline.moment_of(np.array([first_write, fault.time])).tolist()
        return {
            "title": plain(card.headline),
            "kind": fault.kind,
            "cell": int(grid.cells[index[0]]) if len(index) and real[0] else None,
            "path": sorted(grid.path(sources, end[0]) if end else sources),
            "writes": self._cells([(write.site, write.time) for write in fault.writes if write.since is None]),
            "carry": carry,
            "badges": [
                [grid.rows.index(row.line), number] for number, row in enumerate(card.rows, 1) if row.line in grid.rows
            ],
            "columns": sorted({cell % self._width for cell in self._cells(_events(self._run, fault))}),
            "changed": moments[0],
            "moment": moments[1],
        }

    def operations(self, cell: int, page: int | None = None) -> Json:
        pages, first = pages_of(self._grid, cell)
        page = first if page is None else max(0, min(page, pages - 1))
        graph = operations_of(self._grid, cell, page)
        stacks: dict[int, Any] = {}
        nodes = [self._operation(node, data, stacks) for node, data in graph.nodes(data=True)]
        edges = [[str(source), str(target)] for source, target in graph.edges()]
        return {"cell": cell, "page": page, "pages": pages, "nodes": nodes, "edges": edges, "stacks": stacks}

    def _operation(self, node: int, data: Json, stacks: dict[int, Any]) -> Json:
        trace, grid, phrases = self._run.trace, self._grid, self._phrases
        found: Json = {"id": str(node), "at": data["at"], "own": data.get("own", False)}
        index, real = (value[0] for value in grid.index_of(np.array([node])))
        if not real:
            weight = weight_of(node)
            record = None if weight is None else trace.notes.weights[weight]
            name = (record and record.name) or ("leaf" if node < 0 else "not kept")
            return found | {"leaf": True, "name": name, "layout": phrases.layout(record.layout if record else None)}
        row = grid.nodes[index]
        site = int(row["site"])
        stacks.setdefault(site, phrases.stack(site))
        times = np.array([node, grid.changed[index], grid.reached[index], row["freed"] or NEVER])
        modules = (phrases.weight_behind(below).rpartition(".")[0] for below in self._run.edges.inputs(node))
        classes = (frame.module for frame in reversed(trace.stack(site)) if frame.module)
        return found | {
            **dict(zip(("made", "changed", "reached", "freed"), grid.timeline.moment_of(times).tolist(), strict=True)),
            "name": trace.word(row["operation"]) or "not read",
            "cell": int(grid.cells[index]),
            "site": site,
            "module": next(filter(None, modules), "") or next(classes, ""),
            "saves": self._saves(node) if row["read"] & Read.SAVES else None,
        }

    def _saves(self, node: int) -> list[Json]:
        trace, versions = self._run.trace, self._grid.versions
        conflicts = {c.storage: c for c in self._run.notes.conflicts if c.node == node and c.kind != "freed"}
        found = []
        for index in range(*trace.saves["time"].searchsorted((node, node + 1))):
            save = trace.saves[index]
            conflict = conflicts.get(int(save["storage"]))
            names = self._run.weight_names([int(save["weight"])]) or list(conflict.names if conflict else ())
            now = conflict.version if conflict and conflict.version is not None else versions.latest(index)
            unknown = conflict and conflict.kind == "stale" and (versions.saved[index] == now or node < FIRST_TIME)
            found.append({
                "slot": trace.word(save["slot"]),
                "name": names[0] if names else "",
                "layout": self._phrases.layout(int(save["layout"])),
                "saved": None if unknown else int(versions.saved[index]),
                "now": now,
                "silent": bool(conflict and conflict.kind == "silent"),
            })  # fmt: skip
        return found


def _events(run: Run, fault: Fault) -> list[tuple[int, int]]:
    """The sites and times that the picture of a fault has to show."""
    events = [
        fault.saved,
        *fault.writes,
        fault.backward,
        fault.carry and fault.carry.read,
        fault.growth and fault.growth.made,
    ]
    found = [(event.site, time) for event in events if event for time in (event.time, event.last or event.time)]
    return found + ([(run.trace.site_of(fault.carry.producer), fault.carry.producer)] if fault.carry else [])
