"""Notes which weights get gradients, what they are called, and the writes to them that were not seen."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from workbench.capture import compat
from workbench.capture.probe import Glance, Probe, RunningBackward, RunningStep
from workbench.capture.program.scopes import Scopes
from workbench.options import Options
from workbench.trace.tables import NONE


class WeightsProbe(Probe):
    allows_glances = True

    def begin(self, options: Options) -> None:
        self._name_at = 0
        """The backward from which names may be searched for again. A loop that keeps making weights is searched ever less."""
        self._has_stepped = False
        self._sites_with_inputs = set(self._log.notes.derivatives_by_parameters)

    def before_backward(self, run: RunningBackward) -> None:
        weights = self._graphs.weights
        count = self._log.notes.backward_count
        if (weights.unnamed or self._graphs.modules.unnamed) and count >= self._name_at:
            self._graphs.name(self._position.scopes(run.location, run.frame))
            self._name_at = 2 * count + 1
        for _, tensor, weight in run.graph.walk.held_leaves:
            if weight != NONE and compat.counted_version(tensor) != weights.versions[weight]:
                weights.check_version(weight, compat.counted_version(tensor), run.location.site)
        if run.inputs and run.location.site not in self._sites_with_inputs:
            self._note_inputs(run)

    def _note_inputs(self, run: RunningBackward) -> None:
        notes = self._log.notes
        self._sites_with_inputs.add(run.location.site)
        trained = {id(tensor) for _, tensor, weight in run.leaves if weight != NONE and notes.weights[weight].optimizer}
        if all(isinstance(value, Parameter) or id(value) in trained for value in run.inputs):
            notes.derivatives_by_parameters.append(run.location.site)

    def after_backward(self, run: RunningBackward, returned: list[Tensor]) -> None:
        records = self._log.notes.weights
        time = (run.outer or run).graph.time
        for _, _, weight in run.leaves:
            if weight != NONE:
                record = records[weight]
                record.has_gradient = True
                if not returned:
                    record.last_gradient = time
                    record.first_gradient = record.first_gradient or time

    def before_step(self, step: RunningStep) -> None:
        if not self._has_stepped and not self._log.notes.backward_count:  # a backward may never come
            self._graphs.name(self._position.scopes(step.location, step.frame))
        self._has_stepped = True

    def after_glance(self, glance: Glance) -> bool:
        for record in map(self._log.notes.weights.__getitem__, glance.weights):
            record.last_gradient = glance.time
        return True

    def finish(self, variables: Mapping[str, Any]) -> None:
        scopes = Scopes([self._position.namespace, variables])
        self._graphs.snapshot(scopes, is_last=True)
        self._graphs.name(scopes)
        self._graphs.weights.name_lost_parameters(scopes)
        self._graphs.weights.check_versions(scopes)
