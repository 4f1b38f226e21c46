"""Has the saved tensors read of each graph that looks larger than all before it, so that the peak of memory is measured.

To read them at every backward would be too slow. The sizes of a few results show a longer sequence or a larger batch.
"""

import math
from itertools import islice

from workbench.capture import compat
from workbench.capture.compat import AccumulateGrad, Node
from workbench.capture.live.nodes import SAVES_PER_WALK
from workbench.capture.probe import Glance, Probe, RunningBackward
from workbench.options import Options

_RESULTS_LOOKED_AT = 24
_GROWTH = 1.02
_MOST_RECORDS = 60
_VALUES_WORTH_A_GLANCE = 100_000
"""A settled loop of smaller graphs is quick, and takes little memory. Even this look would slow it."""


class PeakProbe(Probe):
    def begin(self, options: Options) -> None:
        self._most_values = 0
        self._most_nodes = 0
        self._records_left = _MOST_RECORDS

    def before_glance(self, glance: Glance) -> bool:
        if self._most_values < _VALUES_WORTH_A_GLANCE or not self._records_left:
            return True
        return _values_near(glance.root) <= _GROWTH * self._most_values

    def before_backward(self, run: RunningBackward) -> None:
        if run.inputs or run.outer or not run.roots or not self._records_left:
            return
        ids = run.graph.walk.ids
        values = _values_near(run.roots[0])
        if values <= _GROWTH * self._most_values and len(ids) <= _GROWTH * self._most_nodes:
            return
        self._records_left -= 1
        self._most_values = max(self._most_values, values)
        self._most_nodes = max(self._most_nodes, len(ids))
        for node, own_id in islice(ids.items(), SAVES_PER_WALK):
            if own_id > 0:
                self._graphs.nodes.log_saves(node, own_id, run.graph.time)
                self._log.needed_times.add(own_id)


def _values_near(node: Node | None) -> int:
    """Return how many values there are in the results along one path from the loss into the model."""
    total = 0
    for _ in range(_RESULTS_LOOKED_AT):
        if node is None:
            break
        total += math.prod(compat.shape_of_result(node))
        inputs = [below for below, _ in node.next_functions if below is not None and type(below) is not AccumulateGrad]
        node = min(inputs, key=compat.sequence_nr_of, default=None)  # a newer one is often a weight's view
    return total
