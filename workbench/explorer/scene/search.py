"""All that the search box can find, each thing with the place at which it is shown."""

from dataclasses import dataclass

import numpy as np

from workbench.analysis.saved_memory import IterationGraph
from workbench.explorer.graph.grid import Grid
from workbench.explorer.graph.states import positions_in
from workbench.explorer.scene import addresses
from workbench.explorer.scene.line_levels import row_texts
from workbench.findings.phrases import Phrases
from workbench.findings.words import printable
from workbench.trace.tables import NONE, Ints

_MAX_MODULES = 5_000


@dataclass(slots=True)
class SearchEntry:
    kind: str
    text: str
    detail: str
    """A module's class, or where the thing is."""
    opens: str = ""
    """The address of its module. Without one, it opens at the first of its rows."""
    rows: tuple[int, ...] = ()


def entries(grid: Grid, phrases: Phrases, graph: IterationGraph) -> list[SearchEntry]:
    """Return the modules, parameters, operations and lines. Operations within modules are those of one iteration."""
    trace = grid.run.trace
    modules = grid.run.modules.modules[:_MAX_MODULES]
    texts = [row_texts(phrases, line) for line in grid.rows]
    found = []
    for module in modules[1:]:
        found.append(SearchEntry("module", module.name, module.class_name, addresses.of_module(module)))

    rows_of_weights = _rows_that_use_weights(grid)
    for module in modules:
        for attribute, weight in module.parameters.items():
            rows = rows_of_weights.get(weight, ())
            found.append(SearchEntry("parameter", f"{module.name}.{attribute}", "", addresses.of_module(module), rows))
    in_modules = set(grid.run.modules.root.weights())
    for weight, rows in rows_of_weights.items():
        if weight not in in_modules and trace.notes.weights[weight].name:
            found.append(SearchEntry("parameter", trace.notes.weights[weight].name, "", rows=rows))

    for number, operation in _pairs(graph.modules, graph.nodes["operation"]):
        if 0 < number < len(modules):
            module = modules[number]
            found.append(
                SearchEntry("operation", trace.word(operation), f"in {module.name}", addresses.of_module(module))
            )
    for row, operation in _pairs(grid.cell_of_node // grid.width, grid.nodes["operation"]):
        found.append(SearchEntry("operation", trace.word(operation), f"at {texts[row][0]}", rows=(row,)))

    for row, (place, code) in enumerate(texts):
        found.append(SearchEntry("line", code, place, rows=(row,)))
    for entry in found:
        entry.text = printable(entry.text)
        entry.detail = printable(entry.detail)
    return found


def _rows_that_use_weights(grid: Grid) -> dict[int, tuple[int, ...]]:
    trace = grid.run.trace
    edges = trace.edges[(trace.edges["input"] < 0) & (~trace.edges["input"] < len(trace.notes.weights))]
    positions, is_there = positions_in(grid.node_ids, edges["time"])
    found: dict[int, tuple[int, ...]] = {}
    for row, weight in _pairs(grid.cell_of_node[positions[is_there]] // grid.width, ~edges["input"][is_there]):
        found[weight] = (*found.get(weight, ()), row)
    return found


def _pairs(firsts: Ints, seconds: Ints) -> list[tuple[int, int]]:
    """Return the distinct pairs, in order, without those whose second is not known."""
    is_known = seconds != NONE
    keys = np.unique(firsts[is_known] << 32 | seconds[is_known])
    return [divmod(key, 1 << 32) for key in keys.tolist()]
