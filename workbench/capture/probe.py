"""What a check is: a probe, which is told of the events that it cares about, and keeps its own state.

The events hold frames, tensors and graphs, so a probe must not keep one.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from threading import get_ident
from types import FrameType
from typing import Any, Concatenate, NamedTuple, ParamSpec

from torch import Tensor

from workbench.capture.compat import Node, next_sequence_nr
from workbench.capture.live.backward_graph import BackwardGraph
from workbench.capture.live.nodes import Leaf
from workbench.capture.parts import RecorderPart
from workbench.capture.program.loops import LiveLoop
from workbench.capture.program.stacks import Location
from workbench.options import Options
from workbench.trace.records import Moment

_Arguments = ParamSpec("_Arguments")


@dataclass(slots=True, eq=False)
class RunningBackward:
    location: Location
    frame: FrameType
    roots: list[Node]
    retain_graph: bool
    create_graph: bool
    graph: BackwardGraph
    leaves: list[Leaf]
    """Those that get a gradient. The leaves of the backwards within this one are added as those end."""
    outer: "RunningBackward | None"
    """The backward within which this one runs, as a reentrant checkpoint's does."""
    outputs: Sequence[Any]
    inputs: Sequence[Any]
    """What the gradients are asked for. Empty for a plain backward."""
    loss: float | None
    """The single number from which a plain backward starts, if that is on the CPU."""
    thread: int = field(default_factory=get_ident)
    """The thread that started it, or that started the outermost backward around it."""
    next_number: int = field(default_factory=next_sequence_nr)
    """The next sequence number of the backward's own thread, as it began."""
    failed_at: int | None = None
    """The id of the node that raised, once a probe has found it."""
    clean_ups: list[Callable[[], None]] = field(default_factory=list)
    """What has to be done when it is over, even if the recording has ended meanwhile."""

    @property
    def moment(self) -> Moment:
        return Moment(self.graph.time, self.location.site)


class Glance(NamedTuple):
    """A plain backward on the CPU and at rest, whose graph is exactly that of an earlier one."""

    time: int
    site: int
    loss: float
    root: Node
    leaves: list[Tensor]
    weights: list[int]
    nodes: list[int]
    """The ids of its operations."""


class RunningStep(NamedTuple):
    """The update of one group of parameters by one of torch's optimizers."""

    moment: Moment
    location: Location
    frame: FrameType
    parameters: Sequence[Tensor]
    storages: list[int]
    weights: list[int]
    versions: list[int]
    """Those that the parameters had before."""
    learning_rate: object


class TorchCall(NamedTuple):
    name: str
    arguments: list[Any]
    result: Any
    location: Location
    frame: FrameType


class Probe(RecorderPart):
    allows_glances = False
    """Set this if the probe looks at backwards, and can do without those of a settled loop. Or else see `before_glance`."""

    def begin(self, options: Options) -> None:
        """A recording begins. This comes again for each one that begins within it."""

    def on_turn(self, loop: LiveLoop, location: Location, frame: FrameType, time: int) -> None:
        """A loop that is not inside a module has begun an iteration."""

    def on_new_place(self, location: Location, frame: FrameType) -> None:
        """Torch is about to be called from a place that has never called it."""

    def after_call(self, call: TorchCall) -> None:
        """A call has computed something. Only those in `GradScaler.scale` are told, unless `wants_results` is set."""

    def before_write(self, tensors: Sequence[Tensor]) -> None:
        """A call or a step is about to write to these tensors."""

    def after_write(self, moment: Moment, call: str, tensor: Tensor, weight: int) -> None:
        """A call that is no step has written to a tensor. One of the next two follows, unless autograd has tracked it."""

    def after_update_by_hand(self, moment: Moment, weight: int) -> None:
        """That tensor is a weight."""

    def after_plain_write(self, moment: Moment, call: str, storage: int) -> None:
        """That tensor is no weight, and so may be a gradient. A sparse one gives its identity for its storage."""

    def before_backward(self, run: RunningBackward) -> None:
        """The graph has been walked, and the engine is about to run it."""

    def after_backward(self, run: RunningBackward, returned: list[Tensor]) -> None:
        """A backward has gone well. Only `autograd.grad` has `returned` gradients; others leave them on the leaves."""

    def before_glance(self, glance: Glance) -> bool:
        """Return whether this probe can do without `before_backward`. Only those that look at backwards are asked."""
        return False

    def after_glance(self, glance: Glance) -> bool:
        """Return whether it can do without `after_backward` too. Both run in nearly every iteration, so keep them short."""
        return True

    def after_failure(self, run: RunningBackward, error: BaseException) -> None:
        """A backward has raised."""

    def before_step(self, step: RunningStep) -> None: ...

    def after_step(self, step: RunningStep) -> None: ...

    def finish(self, variables: Mapping[str, Any]) -> None:
        """The trace is about to be taken. These are the variables that the program has left."""


_EVENTS = [event for name, event in vars(Probe).items() if callable(event) and not name.startswith("_")]


class Probes:
    """Tells each event to the probes that have a method for it, in their order."""

    def __init__(self) -> None:
        self._listeners: dict[object, list[Callable[..., Any]]] = {event: [] for event in _EVENTS}

    def add(self, probe: Probe) -> None:
        events = [event for event in _EVENTS if getattr(type(probe), event.__name__) is not event]
        looks_at_backwards = Probe.before_backward in events or Probe.after_backward in events
        if looks_at_backwards and not probe.allows_glances:
            events.append(Probe.before_glance)
        for event in dict.fromkeys(events):
            self._listeners[event].append(getattr(probe, event.__name__))

    def all_agree(self, question: Callable[[Probe, Glance], bool], glance: Glance) -> bool:
        return all(map(operator.call, self._listeners[question], repeat(glance)))

    def tell(
        self, event: Callable[Concatenate[Probe, _Arguments], None], *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> None:
        for listener in self._listeners[event]:
            listener(*args, **kwargs)
