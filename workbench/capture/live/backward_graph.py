"""Works out which part of a graph one backward runs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from workbench.capture.compat import AccumulateGrad, Node
from workbench.capture.live import formulas
from workbench.capture.live.nodes import Nodes, Walk


@dataclass(slots=True)
class BackwardGraph:
    """The part of a graph that one backward runs. Do not keep one: it holds the graph."""

    time: int
    walk: Walk
    targets: set[Node] | None
    """With `inputs=`: the nodes whose gradients are asked for, and every node that leads to one."""
    runs: dict[Node, int]
    """The nodes that the engine will run, with their ids."""

    def needed_by(self, node: Node, slot: str) -> tuple[int, ...]:
        """Return the node's inputs whose gradients this backward computes from the tensor in a slot."""
        inputs = [below for below, _ in node.next_functions]
        readers = [inputs[position] for position in formulas.readers(node, slot)]
        return tuple(self.walk.ids[reader] for reader in readers if self.targets is None or reader in self.targets)


def nodes_of_outputs(values: Sequence[Any]) -> list[Node]:
    """Return the nodes of some tensors or of `GradientEdge`s. A leaf tensor has none."""
    nodes = [value.grad_fn if isinstance(value, Tensor) else value.node for value in values]
    return [node for node in nodes if node is not None]


def walk_backward(nodes: Nodes, time: int, roots: list[Node], inputs: Sequence[Any], with_saves: bool) -> BackwardGraph:
    """Return what a backward runs: all that lies below its roots, or only what leads to one of its inputs.

    Like the engine, the walk stops at nodes that are older than all of the inputs. Otherwise each step of an unrolled
    inner loop would go through all the steps before it.
    """
    if not inputs:
        walk = nodes.walk(roots, revisit=True, with_saves=with_saves)
        return BackwardGraph(time, walk, None, walk.ids)
    targets = nodes_of_outputs(inputs)
    ids = {node: nodes.identify(node) for node in targets if type(node) is not AccumulateGrad}
    has_leaves = len(targets) < len(inputs) or AccumulateGrad in map(type, targets)
    walk = nodes.walk(roots, revisit=True, with_saves=with_saves, oldest=0 if has_leaves else min(ids.values()))
    asked_for = set(map(id, inputs))
    targets += [leaf.accumulator for leaf in walk.held_leaves if id(leaf.tensor) in asked_for]
    runs = _leading_to(targets, walk)
    if not has_leaves:
        walk.ids.update(ids)  # a view's node can be newer than its consumer, at which the walk has then stopped
    return BackwardGraph(time, walk, {*runs, *targets}, runs)


def _leading_to(targets: list[Node], walk: Walk) -> dict[Node, int]:
    above = defaultdict(list)
    for node in walk.ids:
        for below, _ in node.next_functions:
            above[below].append(node)
    found: dict[Node, int] = {}
    stack = list(targets)
    while stack:
        for node in above.pop(stack.pop(), ()):
            found[node] = walk.ids[node]
            stack.append(node)
    return found
