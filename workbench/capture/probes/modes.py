"""Notices a model that is trained in eval mode, or measured in train mode. Only dropout and batch norm make that matter."""

import inspect
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, pairwise
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from workbench.capture import compat
from workbench.capture.probe import Probe, RunningStep
from workbench.capture.program.names import local_values
from workbench.capture.program.stacks import Location, live_frames
from workbench.options import Options
from workbench.trace.records import Moment, Symptom
from workbench.trace.tables import NONE

_FRAMES_OF_A_LAYER = 5
_MOST_GROUPS = 32
_MOST_PLACES = 50


@dataclass
class _Trained:
    """The outermost module with such layers that a group of parameters belongs to."""

    model: "weakref.ref[nn.Module]"
    first_in_eval: Moment | None = None
    steps_in_eval: int = 0
    steps: int = 0


class ModesProbe(Probe):
    def begin(self, options: Options) -> None:
        self._trained: dict[int, _Trained | None] = {}
        """By the first weight of the group."""
        self._places_left = _MOST_PLACES
        self._last_update = 0
        self._own_dropouts: set[int] = set()
        """The `id` of the code of each `forward` of the user's that reads `self.training`, and was seen to call a dropout."""

    def on_new_place(self, location: Location, frame: FrameType) -> None:
        for (_, inner), (outer, caller) in pairwise(islice(live_frames(location, frame), _FRAMES_OF_A_LAYER)):
            if outer.call.origin.user and "training" in caller.f_code.co_names and _drops_values(inner):
                self._own_dropouts.add(id(caller.f_code))
        is_within_autograd = location.caller_of(*compat.CUSTOM_FUNCTION) or location.caller_of(*compat.CHECKPOINT)
        if torch.is_grad_enabled() or is_within_autograd or not self._places_left or not self._log.on_recorded_thread():
            return
        layer = next(_running_modules(islice(live_frames(location, frame), _FRAMES_OF_A_LAYER)), None)
        if layer is None or not self._depends_on_mode(layer):
            return
        # A layer in train mode within a model in eval mode was switched on purpose, as for Monte Carlo dropout.
        if all(module.training for module in _running_modules(live_frames(location, frame))):
            self._places_left -= 1
            at = Moment(self._log.now(), location.site)
            number = self._graphs.modules.number_of(layer)
            self._log.symptom(Symptom("measured_in_train_mode", at, module=number, detail=type(layer).__name__))

    def after_step(self, step: RunningStep) -> None:
        self._note_update(step.weights, step.moment)

    def after_update_by_hand(self, moment: Moment, weight: int) -> None:
        """Count only the first write to a weight since a backward reached it."""
        record = self._log.notes.weights[weight]
        if not record.optimizer and record.last_gradient > self._last_update:
            self._note_update([weight], moment)

    def _note_update(self, weights: list[int], moment: Moment) -> None:
        self._last_update = moment.time
        group = weights[0] if weights else NONE
        if group not in self._trained and len(self._trained) < _MOST_GROUPS:
            self._trained[group] = self._model_of(set(weights) - {NONE})
        if (trained := self._trained.get(group)) and (model := trained.model()) is not None:
            trained.steps += 1
            if not model.training:
                trained.steps_in_eval += 1
                trained.first_in_eval = trained.first_in_eval or moment

    def _model_of(self, weights: set[int]) -> _Trained | None:
        for module, parts in self._graphs.modules.outermost_called():
            parameters = (each for part in parts for each in vars(part).get(compat.PARAMETERS, {}).values())
            own = (self._graphs.weights.known_weight(each) for each in parameters if isinstance(each, Tensor))
            if any(map(self._depends_on_mode, parts)) and not weights.isdisjoint(own):
                return _Trained(weakref.ref(module))
        return None

    def _depends_on_mode(self, module: nn.Module) -> bool:
        if isinstance(module, compat.Dropout):
            return module.p > 0
        if isinstance(module, compat.BatchNorm):
            return module.track_running_stats
        forward = inspect.getattr_static(module, "forward", None)  # a scripted module's runs code when it is looked up
        return type(forward) is FunctionType and id(forward.__code__) in self._own_dropouts

    def finish(self, variables: Mapping[str, Any]) -> None:
        for trained in filter(None, self._trained.values()):
            model = trained.model()
            if trained.first_in_eval and trained.steps_in_eval > 1 and model is not None:
                numbers = (trained.steps_in_eval, trained.steps)
                module = self._graphs.modules.number_of(model)
                self._log.symptom(
                    Symptom("trained_in_eval_mode", trained.first_in_eval, numbers=numbers, module=module)
                )


def _running_modules(frames: Iterable[tuple[Location, FrameType]]) -> Iterator[nn.Module]:
    """Yield the modules whose `forward` is among the frames, innermost first."""
    for _, frame in frames:
        module = local_values(frame).get("self") if frame.f_code.co_name == "forward" else None
        if isinstance(module, nn.Module):
            yield module


def _drops_values(frame: FrameType) -> bool:
    """Return whether a frame is that of one of torch's dropout functions, with a rate above zero."""
    if "dropout" not in frame.f_code.co_name or frame.f_globals is not vars(nn.functional):
        return False
    rate = local_values(frame).get("p")
    return isinstance(rate, float) and rate > 0
