"""The autograd graph folded by module, one level at a time."""

from functools import cached_property

import numpy as np

from workbench.analysis.modules import ModelPart
from workbench.analysis.saved_memory import IterationGraph
from workbench.explorer.graph.folding import Item, folded, items_in, shown_children, shown_parent
from workbench.explorer.graph.grid import Grid
from workbench.explorer.graph.states import SaveState, StateChange, positions_in
from workbench.explorer.scene import addresses
from workbench.explorer.scene.levels import MAX_INPUTS, PAGE, Box, Boxes, BoxKind, Facts, Level, Link, page_of
from workbench.explorer.scene.module_facts import ModuleFacts, relative_name, telling_name
from workbench.findings.phrases import Phrases
from workbench.findings.words import printable, size
from workbench.trace.records import forward_name
from workbench.trace.tables import NONE, Rows, between

_MAIN_SHARE = 0.85
_INPUT = "input"
_OUTPUT = "output"


class ModuleLevels:
    def __init__(self, grid: Grid, phrases: Phrases, boxes: Boxes, facts: ModuleFacts) -> None:
        self._grid = grid
        self._run = grid.run
        self._tree = grid.run.modules
        self._phrases = phrases
        self._boxes = boxes
        self._facts = facts
        self._by_name = {printable(module.name): module for module in self._tree.modules}
        self._folded: dict[ModelPart, tuple[IterationGraph, list[Item]]] = {}

    @cached_property
    def _finding_modules(self) -> list[ModelPart | None]:
        """For each finding, the module in which its operation was made."""
        nodes = np.array([node or 0 for node in self._boxes.finding_nodes], np.int64)
        positions, is_there = positions_in(self._run.trace.node_ids, nodes)
        numbers = np.full(len(nodes), NONE)
        numbers[is_there] = self._tree.modules_of(self._run.trace.nodes[positions[is_there]])
        return [None if number == NONE else self._tree.modules[number] for number in numbers.tolist()]

    def opening_address(self) -> str:
        """Return the level to start at. It is within the modules that are little more than a wrapper of one part."""
        module = self._tree.root
        while (main_part := self._main_part(module)) is not None:
            module = main_part
        return addresses.of_module(module)

    def _main_part(self, module: ModelPart) -> ModelPart | None:
        node_modules = self._facts.graph.modules
        in_children = module.contains(node_modules) & (node_modules != module.number)
        for child in shown_children(module):
            if child.children and child.contains(node_modules).sum() > _MAIN_SHARE * in_children.sum():
                return child
        return None

    def has_level(self, finding: int) -> bool:
        """Return whether there is such a finding, and its operation is in the trace."""
        return finding < len(self._finding_modules) and self._finding_modules[finding] is not None

    def address_of_finding(self, finding: int) -> str:
        """Return the level at which a finding's operation has a box of its own."""
        module = self._finding_modules[finding] or self._tree.root
        node = self._boxes.finding_nodes[finding]
        graph, items = self._contents(module)
        for item in items:
            if item.parts and node in graph.node_ids[item.positions]:
                return addresses.of_repeats(module, int(graph.node_ids[item.positions[0]]))
        return addresses.of_module(module)

    def _contents(self, module: ModelPart) -> tuple[IterationGraph, list[Item]]:
        if module not in self._folded:
            graph = self._graph_for(module)
            self._folded[module] = graph, folded(self._run, graph, items_in(graph, module))
        return self._folded[module]

    def _graph_for(self, module: ModelPart) -> IterationGraph:
        """Return the iteration to show of a module: that of a finding in it, or else the one that the bytes are of."""
        for node, own_module in zip(self._boxes.finding_nodes, self._finding_modules, strict=True):
            if own_module is module and node is not None:
                return IterationGraph(self._run, node)
        return self._facts.graph

    def level(self, name: str, first_repeat: int | None, wanted_page: int | None) -> Level | None:
        """Return the inside of a module, or only those repeats in it that begin with a certain node."""
        module = self._by_name.get(name)
        if module is None:
            return None
        graph, items = self._contents(module)
        trail = self._trail(module)
        if first_repeat is not None:
            for item in items:
                if item.parts and graph.node_ids[item.positions[0]] == first_repeat:
                    trail.append(Link(self._repeats_title(item, module), addresses.of_repeats(module, first_repeat)))
                    items = list(item.parts)
                    break

        important = self._important(graph, items) if wanted_page is None else 0
        page, pages = page_of(len(items), wanted_page, important)
        level = Level(trail[-1].opens, trail, self._caption(graph), page, pages, self._facts.summary(module))
        items = items[page * PAGE : (page + 1) * PAGE]
        total = graph.saved_bytes(module)
        boxes = [self._box(graph, item, module, total) for item in items]
        level.chosen = _first_choice(boxes)
        edges = self._connect(graph, module, items, boxes)
        level.arrange(boxes, edges)
        return level

    def _caption(self, graph: IterationGraph) -> str:
        when = self._phrases.when(graph.time)
        return when if self._run.iterations.number_at(graph.time) is None else f"as in {when}"

    def _trail(self, module: ModelPart) -> list[Link]:
        trail = []
        while (parent := shown_parent(module)) is not None:
            trail.append(Link(relative_name(module, parent), addresses.of_module(module)))
            module = parent
        return [Link("All code", addresses.of_module(module)), *reversed(trail)]

    def _important(self, graph: IterationGraph, items: list[Item]) -> int:
        """Return the position of the first item that has a finding's operation."""
        is_finding = np.isin(graph.node_ids, [node for node in self._boxes.finding_nodes if node is not None])
        if not is_finding.any():
            return 0
        return next((position for position, item in enumerate(items) if is_finding[item.positions].any()), 0)

    def _box(self, graph: IterationGraph, item: Item, around: ModelPart, total: int | None) -> Box:
        nbytes = int(graph.node_sizes[item.positions].sum()) if graph.is_read[item.positions].all() else None
        if item.module is None and not item.parts:
            box = self._boxes.operation(graph.nodes[item.positions[0]], around, graph.size_of_save)
            if nbytes:
                box.facts = Facts(size(nbytes), nbytes / total if total else 0.0)
            return box

        first_node = int(graph.node_ids[item.positions[0]])
        parts = item.parts or (item,)
        modules = list(dict.fromkeys(part.module for part in parts if part.module))
        own_nodes = graph.node_ids[[part.positions[0] for part in parts if part.module is None]]
        box = Box(f"from {first_node}", BoxKind.MODULE, "", self._facts.states(modules, own_nodes))
        box.facts = self._facts.facts(modules, nbytes, total)
        box.findings = self._findings_in(modules, own_nodes)
        if item.module:
            box.title = telling_name(item.module, around)
            box.subtitle = printable(item.module.class_name)
            box.opens = addresses.of_module(item.module)
        else:
            box.kind = BoxKind.REPEATS
            box.title = self._repeats_title(item, around)
            box.subtitle = f"{item.repeats} × {self._pattern(graph, item)}"
            box.opens = addresses.of_repeats(around, first_node)
        return box

    def _findings_in(self, modules: list[ModelPart], own_nodes: Rows) -> list[int]:
        found = []
        for finding, module in enumerate(self._finding_modules):
            is_in_module = module is not None and any(outer in modules for outer in module.with_ancestors())
            if is_in_module or self._boxes.finding_nodes[finding] in own_nodes:
                found.append(finding)
        return found

    def _repeats_title(self, item: Item, around: ModelPart) -> str:
        """Return 'h.0 … h.11' for different modules, and the one name for calls of the same."""
        names = list(dict.fromkeys(telling_name(part.module, around) for part in item.parts if part.module))
        if not names:
            return "repeated operations"
        return names[0] if len(names) == 1 else f"{names[0]} … {names[-1]}"

    def _pattern(self, graph: IterationGraph, item: Item) -> str:
        """Return what it is that repeats, as in 'Linear, Tanh'."""
        words = []
        for part in item.parts[: len(item.parts) // item.repeats]:
            operation = self._run.trace.word(graph.nodes["operation"][part.positions[0]])
            words.append(part.module.class_name if part.module else forward_name(operation))
        return printable(", ".join(words))

    def _connect(
        self, graph: IterationGraph, module: ModelPart, items: list[Item], boxes: list[Box]
    ) -> list[tuple[str, str]]:
        """Return the edges between the boxes. Those that they need besides, such as the parameters, are added."""
        box_ids = np.full(len(graph.nodes) + 1, "", object)
        for item, box in zip(items, boxes, strict=True):
            box_ids[item.positions] = box.id
        shown = graph.node_ids[box_ids[:-1] != ""]
        operations = {box.id for box in boxes if box.kind is BoxKind.OPERATION}
        rows = between(self._run.trace.edges, graph.start, graph.end)
        rows = rows[np.isin(rows["time"], shown) | np.isin(rows["input"], shown)]

        def boxes_of(nodes: Rows) -> list[str]:
            positions, is_there = positions_in(graph.node_ids, nodes)
            return box_ids[np.where(is_there, positions, -1)].tolist()

        edges: dict[tuple[str, str], None] = {}
        leaves: dict[int, Box] = {}
        for below, source, target in zip(
            rows["input"].tolist(), boxes_of(rows["input"]), boxes_of(rows["time"]), strict=True
        ):
            if below > 0 and source != target:
                edges[source or _INPUT, target or _OUTPUT] = None
            elif below < 0 and target in operations and len(leaves) < MAX_INPUTS:
                leaves[below] = self._boxes.leaf(below, module)
                edges[leaves[below].id, target] = None
        boxes += leaves.values()
        for port in (_INPUT, _OUTPUT):
            if any(port in edge for edge in edges):
                boxes.append(Box(port, BoxKind.OUTSIDE, port, [StateChange(0, SaveState.LEAF)]))
        return list(edges)


def _first_choice(boxes: list[Box]) -> str:
    """Return the operation whose details to show at first: a finding's, or in a plain layer the one that saves most."""
    operations = [box for box in boxes if box.kind is BoxKind.OPERATION]
    for box in operations:
        if box.findings:
            return box.id
    saving = [box for box in operations if box.details and box.details.saves]
    if len(operations) < len(boxes) or not saving:
        return ""
    return max(saving, key=lambda box: box.facts.share if box.facts else 0).id
