"""Reads the shapes in each backward's first graphs, and after a new line, for a loss that does not compute what it seems to.

Only sizes and axes are read, and no saved tensor is unpacked: that could run the user's hooks or a checkpoint.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

import torch

from workbench.capture.compat import AccumulateGrad, Node
from workbench.capture.compat import shape_of_result as _shape
from workbench.capture.live.saves import saves_of
from workbench.capture.probe import Probe, RunningBackward
from workbench.capture.probes.loss_forms import (
    Softmax,
    as_softmax,
    inputs_of,
    logits_taken_by,
    name_of,
    scores_taken_by,
    sigmoid_behind,
    softmax_behind,
    source_of,
)
from workbench.capture.program.stacks import Location
from workbench.options import Options
from workbench.trace.records import Moment, Symptom, SymptomName

_BACKWARDS_PER_SITE = 2
_MOST_RESTARTS = 16
"""A recursive model gets to new places without end."""
_MOST_NODES = 3_000
_COMPARISONS = {"Sub", "Rsub", "MseLoss", "SmoothL1Loss", "HuberLoss"}
_COMBINATIONS = {"Mul", "Div", "Add"}
_MAKE_PAIRS_ON_PURPOSE = {"Unsqueeze", "T", "Transpose", "Permute"}
_LAYERS = {"Addmm", "Mm", "Bmm", "Convolution", "Linear"}


class _Seen(NamedTuple):
    what: SymptomName
    earlier: Node | None = None
    shape: Sequence[int] = ()
    broadcast_shape: Sequence[int] = ()


class LossGraphProbe(Probe):
    allows_glances = True

    def begin(self, options: Options) -> None:
        self._looks: Counter[int] = Counter()
        self._told: set[tuple[str, int]] = set()
        self._restarts_left = _MOST_RESTARTS

    def on_new_place(self, location: Location, frame: FrameType) -> None:
        if self._looks and self._restarts_left and torch.is_grad_enabled():
            self._restarts_left -= 1
            self._looks.clear()

    def before_backward(self, run: RunningBackward) -> None:
        site = run.location.site
        if run.inputs or run.outer or self._looks[site] >= _BACKWARDS_PER_SITE:
            return
        self._looks[site] += 1
        loss_part = list(_loss_part(run.roots))
        averaged = _value_by_value(run.roots)
        of_all_pairs = _meant_for_all_pairs(loss_part)
        for node in loss_part:
            broadcast = () if node in of_all_pairs else _broadcast(node, is_averaged=node in averaged)
            self._note_all(run, node, [*broadcast, *_applied_twice(node), *_classes_over_the_batch(node)])
        last_layers = [below for node in loss_part for below in inputs_of(node) if name_of(below) in _LAYERS]
        batch_sizes = {length for layer in last_layers for length in _shape(layer)[:1]}
        for node in list(run.graph.walk.ids)[:_MOST_NODES]:
            self._note_all(run, node, list(_single_scores(node, batch_sizes)))

    def _note_all(self, run: RunningBackward, node: Node, found: list[_Seen]) -> None:
        for what, other, shape, broadcast_shape in found:
            at, earlier = (self._moment(run, each) if each else None for each in (node, other))
            if at and (what, at.site) not in self._told:
                self._told.add((what, at.site))
                self._log.symptom(
                    Symptom(what, at, earlier, shape=tuple(shape), broadcast_shape=tuple(broadcast_shape))
                )

    def _moment(self, run: RunningBackward, node: Node) -> Moment:
        own_id = run.graph.walk.ids[node]
        return Moment(own_id, self._graphs.nodes.site_of(own_id))


def _loss_part(roots: list[Node]) -> Iterator[Node]:
    """Yield the operations between the loss and the last layers: those that are reached without passing one."""
    waiting = list(roots)
    seen = set(waiting)
    while waiting and len(seen) < _MOST_NODES:
        node = waiting.pop()
        if type(node) is not AccumulateGrad and name_of(node) not in _LAYERS:
            yield node
            waiting += [below for below in inputs_of(node) if below not in seen]
            seen.update(inputs_of(node))


def _meant_for_all_pairs(loss_part: list[Node]) -> set[Node]:
    """Return the operations that go into a kernel of all pairs, or that are combined with a product of matrices."""
    kernels = [node for node in loss_part if name_of(node) == "Exp" and _shape(node)]
    sums = [node for node in loss_part if name_of(node) in ("Add", "Sub") and _is_of_pairs(_shape(node))]
    with_products = [node for node in sums if any(_is_a_product_of_pairs(each, node) for each in inputs_of(node))]
    return _value_by_value([*kernels, *with_products])


def _is_of_pairs(shape: list[int]) -> bool:
    return len(shape) >= 2 and shape[0] == shape[1] > 1


def _is_a_product_of_pairs(node: Node, user: Node) -> bool:
    product = source_of(node, also_through={"Mul"})
    return name_of(product) in _LAYERS and _shape(product) == _shape(user)


def _value_by_value(roots: list[Node]) -> set[Node]:
    """Return the operations whose results go into these with no sum along an axis on the way.

    A product of all pairs that is summed row by row is meant. One that goes straight into a mean makes little sense.
    """
    found = set(roots)
    waiting = list(roots)
    while waiting and len(found) < _MOST_NODES:
        node = waiting.pop()
        shape = _shape(node)
        alike = {below for below in inputs_of(node) if not shape or _shape(below) == shape} - found
        found |= alike
        waiting += alike
    return found


def _broadcast(node: Node, is_averaged: bool) -> Iterator[_Seen]:
    """Find a value for each sample that meets those of all other samples. One that was given an axis for that is meant to."""
    if name_of(node) not in _COMPARISONS | _COMBINATIONS:
        return
    pairs = _shape(node)
    operands = inputs_of(node)
    expanded = [operand for operand in operands if name_of(operand) == "Expand"]
    if expanded and name_of(node).endswith("Loss"):  # torch's own losses broadcast first
        pairs = _shape(expanded[0])
        operands = [inputs_of(operand)[0] for operand in expanded]
    if not _is_of_pairs(pairs):
        return
    if not is_averaged and (len(pairs) > 2 or name_of(node) in _COMBINATIONS):
        return
    forms = [pairs[1:], [pairs[0], 1, *pairs[2:]], [1, *pairs[1:]]]
    shapes = [_shape(operand) for operand in operands]
    # An operand without a graph is a constant, and may be a whole table.
    if name_of(node) in _COMBINATIONS and len(operands) == 1:
        shapes += [list(save.tensor.shape) for save in saves_of(node)] or [pairs]
    if all(shape in forms for shape in shapes) and not _are_paired_on_purpose(operands):
        what: SymptomName = "broadcast" if name_of(node) in _COMPARISONS else "broadcast_operand"
        yield _Seen(what, operands[0], shapes[0], pairs)


def _are_paired_on_purpose(operands: list[Node]) -> bool:
    """A prediction is often given a view that fits its target. Between two results, a view is there to make pairs."""
    names = set(map(name_of, operands))
    sources = set(map(source_of, operands))
    if len(sources) < len(operands) or AccumulateGrad in map(type, sources):
        return True
    return bool(names & _MAKE_PAIRS_ON_PURPOSE) or (len(operands) > 1 and "View" in names)


def _applied_twice(node: Node) -> Iterator[_Seen]:
    scores, logits = scores_taken_by(node), logits_taken_by(node)
    if scores is not None and (softmax := softmax_behind(scores)):
        yield _Seen("softmax_twice", softmax)
    if logits is not None and (sigmoid := sigmoid_behind(logits)):
        yield _Seen("sigmoid_twice", sigmoid)


def _classes_over_the_batch(node: Node) -> Iterator[_Seen]:
    """Find a softmax down the rows that a last layer has given. A square of similarities is normalised both ways on purpose."""
    match as_softmax(node):
        case Softmax(scores, [rows, columns], 0, _) if rows != columns > 1 and _is_a_linear_layer(scores):
            yield _Seen("softmax_over_batch", shape=[rows, columns])


def _is_a_linear_layer(node: Node) -> bool:
    """Without a bias, that is a product whose right side is a parameter."""
    if name_of(node) != "Mm":
        return name_of(node) == "Addmm"
    right, _ = node.next_functions[1]
    return right is not None and type(source_of(right)) is AccumulateGrad


def _single_scores(node: Node, batch_sizes: set[int]) -> Iterator[_Seen]:
    """Find a softmax of a layer's single output that runs over that output, or over the batch.

    Attention over a single position has no such layer right below it.
    """
    softmax = as_softmax(node)
    if softmax is None or math.prod(softmax.shape) == 1:
        return
    layer, shape, axis, _ = softmax
    while name_of(layer) in ("View", "UnsafeView", "Squeeze", "Tanh"):
        layer = inputs_of(layer)[0]
    if name_of(layer) not in ("Addmm", "Mm", "Convolution") or _shape(layer)[1:2] != [1]:
        return
    if shape[axis] == 1 and _is_the_outputs_axis(layer, shape, axis):
        yield _Seen("softmax_over_one", shape=shape)
    elif batch_sizes == {shape[axis]} and shape.count(shape[axis]) == 1 and math.prod(shape) > shape[axis] > 1:
        yield _Seen("softmax_over_batch", shape=shape)


def _is_the_outputs_axis(layer: Node, shape: list[int], axis: int) -> bool:
    """Another axis may have the length one by chance, as in a batch of very short sequences."""
    return axis == (1 if name_of(layer) == "Convolution" else len(shape) - 1)
