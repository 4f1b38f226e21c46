"""Lays a graph of boxes out from top to bottom, so that no edge runs through a box.

Boxes stand in layers. An edge that skips a layer gets a narrow place of its own in it, beside the boxes, and edges move
sideways only in the gaps between layers.
"""

from collections import defaultdict
from collections.abc import Hashable
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

import networkx as nx

_GAP_ACROSS = 14
_LANE_WIDTH = 4
_GAP_DOWN = 20
_MAX_GAP_DOWN = 44
_SWEEPS = 3
_WIDTH_WANTED = 560
_GAP_BETWEEN_PARTS = 28


class Point(NamedTuple):
    x: float
    y: float


class Size(NamedTuple):
    width: float
    height: float


class Arrangement(NamedTuple):
    size: Size
    corners: dict[Hashable, Point]
    """The top left corner of each box."""
    routes: dict[tuple[Hashable, Hashable], list[Point]]
    """For each edge, the points from the bottom of its source to the top of its target."""


class _Lane(NamedTuple):
    """The place in a layer at which the edges from one source pass it."""

    source: Hashable
    layer: int


def lay_out(graph: nx.DiGraph, sizes: dict[Hashable, Size]) -> Arrangement:
    """Return where the boxes and edges go. Parts of the graph that are not connected fill rows, like words."""
    corners: dict[Hashable, Point] = {}
    routes: dict[tuple[Hashable, Hashable], list[Point]] = {}
    left = top = width = height = 0.0
    for members in nx.weakly_connected_components(graph):
        part = nx.DiGraph()
        part.add_nodes_from(node for node in graph if node in members)
        part.add_edges_from(graph.edges(list(part)))
        _break_cycles(part)
        layout = _lay_out_connected(part, sizes)
        if left and left + layout.size.width > _WIDTH_WANTED:
            left, top = 0.0, height + _GAP_BETWEEN_PARTS
        corners |= {node: Point(left + x, top + y) for node, (x, y) in layout.corners.items()}
        routes |= {edge: [Point(left + x, top + y) for x, y in route] for edge, route in layout.routes.items()}
        width = max(width, left + layout.size.width)
        height = max(height, top + layout.size.height)
        left += layout.size.width + _GAP_BETWEEN_PARTS
    return Arrangement(Size(width, height), corners, routes)


def _lay_out_connected(graph: nx.DiGraph, sizes: dict[Hashable, Size]) -> Arrangement:
    depths = _depths(graph)
    chains = {}
    layered = nx.DiGraph()
    layered.add_nodes_from(graph)
    for source, target in graph.edges:
        lanes = [_Lane(source, depth) for depth in range(depths[source] + 1, depths[target])]
        depths |= {lane: lane.layer for lane in lanes}
        chains[source, target] = [source, *lanes, target]
        nx.add_path(layered, chains[source, target])
    sizes = {node: sizes.get(node, Size(_LANE_WIDTH, 0)) for node in layered}
    layers: list[list[Hashable]] = [[] for _ in range(max(depths.values(), default=-1) + 1)]
    for node in layered:
        layers[depths[node]].append(node)

    centres = _centres(layered, layers, sizes)
    tops, bottoms = _layer_bounds(layered, layers, sizes, centres)
    corners = {}
    for node in graph:
        middle = (tops[depths[node]] + bottoms[depths[node]]) / 2
        corners[node] = Point(centres[node] - sizes[node].width / 2, middle - sizes[node].height / 2)

    routes = {}
    for (source, target), chain in chains.items():
        leaves_at = _port(source, chain[1], list(layered.successors(source)), centres, sizes)
        arrives_at = _port(target, chain[-2], list(layered.predecessors(target)), centres, sizes)
        route = [Point(leaves_at, corners[source].y + sizes[source].height), Point(leaves_at, bottoms[depths[source]])]
        for lane in chain[1:-1]:
            route += [Point(centres[lane], tops[depths[lane]]), Point(centres[lane], bottoms[depths[lane]])]
        route += [Point(arrives_at, tops[depths[target]]), Point(arrives_at, corners[target].y)]
        routes[source, target] = list(dict.fromkeys(route))
    width = max((centres[node] + sizes[node].width / 2 for node in layered), default=0)
    return Arrangement(Size(width, bottoms[-1] if bottoms else 0), corners, routes)


def _break_cycles(graph: nx.DiGraph) -> None:
    """Remove the edges that close a cycle, as those of a damaged trace may."""
    while not nx.is_directed_acyclic_graph(graph):
        graph.remove_edge(*nx.find_cycle(graph)[-1])


def _depths(graph: nx.DiGraph) -> dict[Hashable, int]:
    """Return each node's layer: as late as possible, so that a parameter stands just above its use."""
    generations = list(nx.topological_generations(graph.reverse(copy=False)))
    depths = {node: depth for depth, nodes in enumerate(reversed(generations)) for node in nodes}
    for node in graph:  # but a dead end stays just below its inputs
        if not graph.out_degree(node) and graph.in_degree(node):
            depths[node] = max(depths[source] for source in graph.predecessors(node)) + 1
    return depths


def _centres(graph: nx.DiGraph, layers: list[list[Hashable]], sizes: dict[Hashable, Size]) -> dict[Hashable, float]:
    """Return the middle of each node. In turns, each goes beneath its inputs and then above its consumers."""
    centres = dict.fromkeys(graph, 0.0)
    downwards = [(layer, graph.pred) for layer in layers]
    upwards = [(layer, graph.succ) for layer in reversed(layers)]
    for layer, neighbours in (upwards + downwards) * _SWEEPS:
        wanted = {}
        for node in layer:
            # A box follows the boxes next to it, which keeps the main path straight and lets the shortcuts bend.
            near = list(neighbours[node])
            boxes = [other for other in near if not isinstance(other, _Lane)]
            wanted[node] = median([centres[other] for other in boxes or near or [node]])
        layer.sort(key=wanted.__getitem__)
        centres |= _side_by_side(layer, wanted, sizes)
    _straighten_lanes(layers, sizes, centres)
    left = min((centres[node] - sizes[node].width / 2 for node in graph), default=0)
    return {node: centre - left for node, centre in centres.items()}


def _straighten_lanes(
    layers: list[list[Hashable]], sizes: dict[Hashable, Size], centres: dict[Hashable, float]
) -> None:
    """Put all the lanes of one source beneath each other, where there is room for that."""
    by_source: dict[Hashable, list[_Lane]] = defaultdict(list)
    for layer in layers:
        for node in layer:
            if isinstance(node, _Lane):
                by_source[node.source].append(node)
    for lanes in by_source.values():
        others = [node for lane in lanes for node in layers[lane.layer] if node != lane]
        own = [centres[lane] for lane in lanes]
        for x in (min(own), max(own)):
            if all(abs(x - centres[other]) >= (sizes[other].width + _GAP_ACROSS) / 2 for other in others):
                centres |= dict.fromkeys(lanes, x)
                break


def _side_by_side(
    layer: list[Hashable], wanted: dict[Hashable, float], sizes: dict[Hashable, Size]
) -> dict[Hashable, float]:
    """Return the centres nearest to the wanted ones at which no two nodes overlap. Nodes that collide move as one."""
    offsets = [0.0]
    for left, right in pairwise(layer):
        offsets.append(offsets[-1] + (sizes[left].width + sizes[right].width) / 2 + _GAP_ACROSS)
    origins = {node: wanted[node] - offset for node, offset in zip(layer, offsets, strict=False)}

    def origin(cluster: list[Hashable]) -> float:
        boxes = [node for node in cluster if not isinstance(node, _Lane)]
        return fmean([origins[node] for node in boxes or cluster])

    clusters: list[list[Hashable]] = []
    for node in layer:
        clusters.append([node])
        while len(clusters) > 1 and origin(clusters[-2]) > origin(clusters[-1]):
            clusters[-2:] = [clusters[-2] + clusters[-1]]
    shifts = [shift for cluster in clusters for shift in [origin(cluster)] * len(cluster)]
    return {node: shift + offset for node, shift, offset in zip(layer, shifts, offsets, strict=False)}


def _layer_bounds(
    graph: nx.DiGraph, layers: list[list[Hashable]], sizes: dict[Hashable, Size], centres: dict[Hashable, float]
) -> tuple[list[float], list[float]]:
    """Return the top and the bottom of each layer. A gap is wider where an edge goes far sideways in it."""
    tops: list[float] = []
    bottoms: list[float] = []
    for layer in layers:
        shifts = [abs(centres[source] - centres[node]) for node in layer for source in graph.predecessors(node)]
        gap = min(_GAP_DOWN + max(shifts, default=0) / 12, _MAX_GAP_DOWN)
        tops.append(bottoms[-1] + gap if bottoms else 0)
        bottoms.append(tops[-1] + max((sizes[node].height for node in layer), default=0))
    return tops, bottoms


def _port(
    box: Hashable, other: Hashable, others: list[Hashable], centres: dict[Hashable, float], sizes: dict[Hashable, Size]
) -> float:
    """Return where on a box's side the edge to one of its neighbours is. It leans towards that neighbour."""
    if len(others) == 1:
        return centres[box]
    reach = sizes[box].width / 2 - 10
    lean = (centres[other] - centres[box]) / 3
    return centres[box] + max(-reach, min(lean, reach))
