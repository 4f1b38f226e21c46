"""The user's modules as a tree, and the module in which each node was made."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from workbench.trace import records
from workbench.trace.tables import NEVER, NONE, TICK_BITS, Ints, Rows
from workbench.trace.trace import Trace

OUTSIDE = 0
"""The number of the tree's root, which stands for the code outside any module."""
_MODULE_ENTRY = "Module._wrapped_call_impl"


@dataclass(eq=False)
class ModelPart:
    name: str
    """The user's variable and then the path, as in `model.2.0`."""
    class_name: str
    parameters: dict[str, int]
    """Its own weights, by attribute."""
    parent: "ModelPart | None" = None
    children: "list[ModelPart]" = field(default_factory=list)
    was_called: bool = False
    number: int = OUTSIDE
    end: int = OUTSIDE
    """The module and all within it have the numbers from `number` up to this one."""

    def with_descendants(self) -> "Iterator[ModelPart]":
        """Yield the module and all within it, each before its children."""
        stack = [self]
        while stack:
            module = stack.pop()
            yield module
            stack += reversed(module.children)

    def with_ancestors(self) -> "Iterator[ModelPart]":
        """Yield the module and all around it, from the inside out."""
        module: ModelPart | None = self
        while module is not None:
            yield module
            module = module.parent

    def weights(self) -> list[int]:
        """Return the weights within the module. One that two of its parts share is there once."""
        return sorted({weight for part in self.with_descendants() for weight in part.parameters.values()})

    def contains(self, numbers: Ints) -> Rows:
        """Return which of these modules are this one or within it."""
        return (self.number <= numbers) & (numbers < self.end)


class ModuleTree:
    """Holds the named modules that the recording used. A model that was built again under its name counts as one."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.root = ModelPart("", "", {})
        named = self._named_records()
        self.by_name = {
            record.name: ModelPart(record.name, record.class_name, dict(record.parameters)) for record in named.values()
        }
        for index in self._called_records() & named.keys():
            self.by_name[named[index].name].was_called = True
        self._link()
        self.modules = list(self.root.with_descendants())
        self.by_name = {module.name: module for module in self.modules}
        self._number()
        self._number_of_record = np.full(len(trace.notes.modules) + 1, OUTSIDE)
        for index, record in named.items():
            self._number_of_record[index] = self.by_name.get(record.name, self.root).number

    def _named_records(self) -> dict[int, records.Module]:
        """Return the modules that had a name in this recording, by their position, in the order of the model."""
        notes = self._trace.notes
        named = [entry for entry in enumerate(notes.modules) if entry[1].name and entry[1].named_at >= notes.start]
        return dict(sorted(named, key=lambda entry: entry[1].named_at))

    def _called_records(self) -> set[int]:
        """Return the modules that this recording called, or into whose earlier calls its backwards went."""
        trace = self._trace
        backwards = trace.backwards[trace.backwards["time"] >= trace.notes.start]
        since = min(trace.notes.start, backwards["oldest"].min(initial=NEVER))
        calls = trace.module_calls[trace.module_calls["time"] >= since]
        return set(np.unique(calls["module"]).tolist())

    def _link(self) -> None:
        """Put each module beneath the one whose name its own continues, and drop the models that were not used."""
        for module in self.by_name.values():
            path = module.name.rpartition(".")[0]
            while path and path not in self.by_name:
                path = path.rpartition(".")[0]
            module.parent = self.by_name.get(path, self.root)
            module.parent.children.append(module)
        models = self.root.children
        self.root.children = [model for model in models if any(part.was_called for part in model.with_descendants())]

    def _number(self) -> None:
        for number, module in enumerate(self.modules):
            module.number = number
        for module in reversed(self.modules):
            module.end = module.children[-1].end if module.children else module.number + 1

    def modules_of(self, nodes: Rows) -> Ints:
        """Return, for rows of the table of nodes, the number of the innermost named module that was being called."""
        found = np.full(len(nodes), OUTSIDE)
        if not self.root.children:
            return found
        trace = self._trace
        sites_by_depth: dict[int, list[int]] = {}
        for site in np.unique(nodes["site"]).tolist():
            for depth, frame in enumerate(trace.stack(site)):
                if frame.function == _MODULE_ENTRY:
                    sites_by_depth.setdefault(depth, []).append(site)
        for depth, sites in sorted(sites_by_depth.items()):
            chosen = np.flatnonzero(np.isin(nodes["site"], sites))
            modules = self._running_at(depth, nodes["time"][chosen])
            is_named = modules != OUTSIDE
            found[chosen[is_named]] = modules[is_named]
        return found

    def _running_at(self, depth: int, nodes: Ints) -> Ints:
        """Return the module whose call stood at this depth of the stack when each node was made."""
        trace = self._trace
        calls = trace.module_calls[trace.module_calls["depth"] == depth]
        if not len(calls):
            return np.full(len(nodes), OUTSIDE)
        positions = calls["time"].searchsorted(nodes, "right") - 1
        latest = calls[positions]
        # Where thinning has dropped nodes since that call, it may have dropped a later call too.
        nodes_made = (nodes - latest["time"]) >> TICK_BITS
        nodes_kept = trace.node_ids.searchsorted(nodes) - trace.node_ids.searchsorted(latest["time"])
        is_sure = (positions >= 0) & (nodes_made == nodes_kept)
        return self._number_of_record[np.where(is_sure, latest["module"], NONE)]
