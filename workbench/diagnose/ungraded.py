"""Parameters that an optimizer is meant to train and that never got a gradient. A note, since that is often meant."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from workbench.graph.run import Run
from workbench.trace.records import Cut


class Ungraded(NamedTuple):
    names: list[str]
    cut: Cut | None


def find_ungraded(run: Run) -> list[Ungraded]:
    notes = run.notes
    if not notes.backward_count or notes.outcome != "completed" or any(gap.reason == "fault" for gap in notes.gaps):
        return []
    missing = {index for index, w in enumerate(notes.weights) if w.optimizer and w.trainable and not w.has_gradient}
    groups: dict[Cut | None, list[int]] = defaultdict(list)
    for cut in notes.cuts if missing else ():
        for weight in missing.intersection(run.edges.weights_below([cut.node])):
            groups[next((known for known in groups if known and known.site == cut.site), cut)].append(weight)
            missing.discard(weight)
    steps = run.iterations.steps[run.iterations.steps["time"] >= notes.start]
    # An optimizer that is only lying about in the namespace has nothing to do with this run.
    in_use = {notes.weights[weight].optimizer for weight in np.unique(steps["weight"]).tolist() if weight >= 0}
    groups[None] = [weight for weight in missing if notes.weights[weight].optimizer in in_use]
    return [Ungraded(names, cut) for cut, weights in groups.items() if (names := run.weight_names(sorted(weights)))]
