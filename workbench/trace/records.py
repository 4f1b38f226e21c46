"""The rare events and the descriptions that the tables point to."""

import re
from enum import StrEnum
from functools import lru_cache
from typing import Annotated, Literal

from msgspec import Meta, Struct

Time = Annotated[int, Meta(ge=-(1 << 62), le=(1 << 63) - 1)]
Count = Annotated[int, Meta(ge=0, le=1 << 62)]
SourceId = Annotated[int, Meta(ge=0, extra={"in": "sources"})]
FrameId = Annotated[int, Meta(ge=0, extra={"in": "frames"})]
LoopId = Annotated[int, Meta(ge=0, extra={"in": "loops"})]
LayoutId = Annotated[int, Meta(ge=0, extra={"in": "layouts"})]
SiteId = Annotated[int, Meta(ge=-1, extra={"in": "sites"})]
WordId = Annotated[int, Meta(ge=-1, extra={"in": "words"})]
ModuleId = Annotated[int, Meta(ge=-1, extra={"in": "modules"})]
WeightId = Annotated[int, Meta(ge=-1, extra={"in": "weights"})]


@lru_cache(maxsize=1_024)
def forward_name(operation: str) -> str:
    """`Mul` for `MulBackward0`."""
    return re.sub(r"Backward\d*$", "", operation)


class Source(Struct, frozen=True):
    """A notebook cell or a file. Libraries' files come without their text."""

    name: str
    text: str = ""
    cell: int | None = None


class Frame(Struct, frozen=True):
    """The expression that one function was evaluating. Columns count UTF-8 bytes, as in `ast`."""

    source: SourceId
    function: str
    user: bool
    line: Count
    end_line: Count
    column: Count
    end_column: Count

    @property
    def module(self) -> str:
        """The class whose `forward` this is, if it is one."""
        return self.function.removesuffix(".forward") if self.function.endswith(".forward") else ""


class LibraryLine(Struct, frozen=True):
    """A line of an installed package that called torch."""

    frame: FrameId
    file: str
    """The path within the folder of packages."""
    code: str
    package: str
    """Its name, and its version if that is known."""


class Site(Struct, frozen=True):
    """A place in the source, with the stack that led to it and the loops around it, outermost first."""

    frames: tuple[FrameId, ...]
    loops: tuple[LoopId, ...]


class Loop(Struct, frozen=True):
    """A loop statement or comprehension, as reached by one chain of calls."""

    header: FrameId
    depth: Count
    counter: str
    """The variable that counts its iterations, if it has one."""
    in_module: bool


class Launch(Struct, frozen=True):
    """The run of several processes that a rank was a part of."""

    job: str
    """The launcher's name for the run, if it gives one."""
    size: int | None
    ended: float
    """When this rank's recording ended, in seconds since 1970."""


class Layout(Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    device: str
    nbytes: Count


class Module(Struct, frozen=True, gc=False):
    """An `nn.Module` that was called, or that is around or within one that was."""

    class_name: str
    name: str = ""
    """The user's variable and then the path, as in `model.2.0`. It is empty if no variable led to the module."""
    named_at: Time = -1
    """When it was last found under a name."""
    parameters: tuple[tuple[str, WeightId], ...] = ()
    """Its own parameters, each with its attribute."""
    modes: tuple[str, ...] = ()
    """'train', 'eval' or both: how it was seen to be called while gradients were on."""


class FirstNorm(Struct, frozen=True, gc=False):
    """The norm of the value from which `--values` measures the distances of a watched tensor or of a weight."""

    label: WordId
    weight: WeightId
    norm: float


class Owner(StrEnum):
    """The kind of object that an attribute or an index is applied to."""

    MODULE = "module"  # for its parameters, buffers and submodules
    OBJECT = "object"
    FROZEN_DATACLASS = "frozen dataclass"
    NAMED_TUPLE = "named tuple"
    TUPLE = "tuple"
    MIXED_TUPLE = "mixed tuple"  # one that also holds numbers, strings or None
    LIST = "list"
    MIXED_LIST = "mixed list"
    DICT = "dict"
    DEQUE = "deque"
    WINDOW = "window"  # a deque that has stopped growing, or soon will


COLLECTIONS = (Owner.LIST, Owner.MIXED_LIST, Owner.DEQUE, Owner.WINDOW)
"""The containers in which a position means nothing."""

GLOBAL = -1
IN_CLOSURE = -2


class Holder(Struct, frozen=True, gc=False):
    """An expression that evaluated to a tensor, or to an optimizer."""

    root: str
    steps: tuple[tuple[str, str], ...] = ()
    """Each `.attribute` or `[key]` that follows, with its `Owner`."""
    depth: int = GLOBAL
    """The position in the stack of the frame whose variable `root` is, or `GLOBAL` or `IN_CLOSURE`."""

    @property
    def name(self) -> str:
        return self.root + "".join(step for step, _ in self.steps)

    @property
    def general_name(self) -> str:
        """`memory[…]` for `memory[3]`. A position in a tuple is part of the name and stays."""
        return self.root + "".join("[…]" if kind in COLLECTIONS else step for step, kind in self.steps)


class Weight(Struct, gc=False):
    """A parameter, or another leaf that the program holds on to."""

    layout: LayoutId
    first_version: Time
    trainable: bool
    parameter: bool
    name: str = ""
    optimizer: Count = 0
    """Weights of one optimizer share a number. 0: none was found."""
    has_gradient: bool = False
    first_gradient: Time = 0
    """The first backward that added to its `.grad`, or 0. `autograd.grad` does not count."""
    last_gradient: Time = 0
    holder: Holder | None = None
    """The parts of `name`."""
    behind: str = ""
    """Set if `name` holds only a result of the weight, such as a cast: the operation that made that result."""
    moved: float | None = None
    norm: float = 0.0
    """Estimates of how far it has come since its first step, and of its norm then."""
    zero_gradients: Count = 0
    """At how many steps its gradient was read, if it was exactly zero at all of them."""


class Moment(Struct, frozen=True, gc=False):
    """When and where something happened."""

    time: Time
    site: SiteId


class OptimizerUse(Struct):
    """An optimizer that a variable holds, or that has stepped. Only the steps of torch's own are known here."""

    name: str = ""
    groups: tuple[tuple[WeightId, ...], ...] = ()
    site: SiteId = -1
    """Where it first stepped."""
    first_step: Time = 0
    last_step: Time = 0
    found_gradients: bool = False
    """Whether any of its steps had a gradient to use."""


class Reuse(Struct):
    """An update used gradients that an earlier one had used, after a backward had added to them."""

    earlier: Moment
    backward: Moment
    update: Moment
    by_hand: bool
    """Whether the updates were plain writes to the weights, and not steps of one of torch's optimizers."""
    weights: list[WeightId]


FailureReason = Literal["no_graph", "unused_input", "unreduced", "recomputed", "inference"]


class Failure(Struct):
    """The error that ended the run, if it is autograd's and is not about a write or a freed graph."""

    reason: FailureReason
    raised: Moment
    names: tuple[str, ...] = ()
    """The names of the loss without a graph, of the unused input, or of the inference tensor."""
    nodes: tuple[Time, ...] = ()
    """The unused inputs, the parameters that were not reduced, or the node whose saved tensor was recomputed."""
    grad_enabled: bool = True
    before: str = ""
    after: str = ""
    """With `before`, the type and shape of a saved tensor in the two runs of a checkpoint."""


class Carrier(Struct, frozen=True):
    """A tensor that outlived a backward and was then read, with its names at the first read."""

    holders: tuple[Holder, ...]
    named_at: Time


class Sharers(Struct, frozen=True):
    """Every name that the target of a write, or a view of it, had when the user's line first ran."""

    site: SiteId
    holders: tuple[Holder, ...]
    complete: bool
    """False if the search was cut short."""


class NamedOptimizer(Struct, frozen=True):
    """One name that an optimizer had when a backward failed."""

    backward: Time
    holder: Holder
    weights: tuple[WeightId, ...]


class Change(Struct, frozen=True):
    """A moment at which watched memory differed. With `since`, it changed somewhere between the two sites."""

    time: Time
    site: SiteId
    call: str
    since: SiteId = -1


Route = Literal["data", "numpy", "fused", "hooks", "ctx", "checkpoint", "statistics"]


class Conflict(Struct):
    """A saved tensor that a backward needed and could not have as it was saved."""

    kind: Literal["stale", "silent", "freed"]
    backward: Time
    node: Time
    slot: str = ""
    storage: Time = 0
    weight: WeightId = -1
    layout: LayoutId | None = None
    version: Time | None = None
    """The tensor's version at the backward."""
    names: tuple[str, ...] = ()
    is_view: bool = False
    needed_by: tuple[Time, ...] = ()
    """The node's inputs whose gradients are computed from the tensor."""
    failed_at: Time = 0
    """Later than `backward` by the writes of hooks and custom functions."""
    route: Route | None = None
    """How a silent change escaped the version check."""
    changes: tuple[Change, ...] = ()
    exposed: SiteId = -1
    """Where its memory was handed to NumPy or DLPack."""


class Refusal(Struct):
    """An in-place write that autograd forbids."""

    time: Time
    site: SiteId
    call: str
    reason: Literal["leaf", "leaf_view", "multi_view", "no_grad_view", "function_view", "inference"]
    names: tuple[str, ...]
    layout: LayoutId
    storage: Time
    made: SiteId
    value_has_graph: bool
    at_use: bool
    """PyTorch let the write pass and raised when the view was next used."""
    is_parameter: bool = False
    """Whether the target is, or is a view of, an `nn.Parameter`."""
    is_trained: bool = False
    """Whether it is, or is a view of, a leaf that had a gradient or was in an optimizer."""
    leaves: tuple[str, ...] = ()
    """The plain variables that held a leaf which requires a gradient."""


class NonFiniteValue(Struct, frozen=True):
    """The call of a forward pass at which a NaN or an infinity first showed."""

    made: Moment
    call: str
    produced: str
    how: Literal["computed", "written", "given", "saved"]
    """Whether it was computed from other values, was written out as a number, or was in an operand already. If the forward
    pass was not watched, it is the first such operand that was saved for backward."""
    inputs: tuple[str, ...] = ()
    """A description of each operand from which it was computed."""
    names: tuple[str, ...] = ()
    """The names of the operand in which it was given."""


class NonFinite(Struct):
    """A backward with a NaN or infinite loss or gradient, and the formula to blame if nodes were being watched."""

    backward: Time
    weights: tuple[WeightId, ...]
    node: Time | None = None
    produced: str = ""
    inputs: tuple[tuple[str, str], ...] = ()
    """What the formula read where it went wrong: a slot and a description of its values."""
    forward_was_finite: bool = True
    loss: NonFiniteValue | None = None
    """Set if the loss itself was not finite, and it was seen where that began."""
    loss_was_finite: bool = True
    scaled: bool = False
    """Whether a GradScaler had scaled the loss."""


LEAKING_ITERATIONS = 10
"""Graphs that are kept from fewer iterations are not called a leak."""


class Snapshot(Struct):
    """The tensors with a graph that were alive at one time."""

    time: Time
    nodes: tuple[Time, ...]
    holders: tuple[tuple[Time, Holder], ...]


class Cut(Struct, frozen=True):
    """A call that passed on a tensor's value without its graph."""

    site: SiteId
    call: str
    node: Time
    time: Time = 0


SymptomName = Literal[
    "broadcast", "broadcast_operand", "softmax_twice", "sigmoid_twice", "softmax_over_batch", "softmax_over_one",
    "cleared_unused", "cleared_before_update", "other_loss", "clipped_after_step", "clipped_before_unscaling",
    "no_gradient_arrived", "no_learning_rate", "diverged", "trained_in_eval_mode", "measured_in_train_mode",
]  # fmt: skip


class Symptom(Struct, frozen=True):
    """Something that a probe saw of how a model trains. docs/trace-format.md says what the fields hold for each."""

    what: SymptomName
    at: Moment
    other: Moment | None = None
    weights: tuple[WeightId, ...] = ()
    numbers: tuple[float, ...] = ()
    module: ModuleId = -1
    detail: str = ""
    shape: tuple[int, ...] = ()
    broadcast_shape: tuple[int, ...] = ()


ExperimentName = Literal["wrong_backward", "mixes_samples", "sees_future"]


class Experiment(Struct, frozen=True):
    """What an experiment of `--deep` has shown at one of the user's lines."""

    what: ExperimentName
    source: SourceId
    line: Count
    detail: str = ""


class Rest(Struct, frozen=True, gc=False):
    """A stretch of time in which the recorder saw only backwards, steps and the calls that it follows.

    The sites of its nodes are those of an earlier iteration with the same graph.
    """

    start: Time
    end: Time


class Gap(Struct, frozen=True):
    """Something that the recorder could not see, or let go of."""

    reason: Literal["fault", "limit", "compiled", "unexplained", "watch", "scaled", "outlived", "unread", "thread"]
    detail: str = ""
    site: SiteId = -1
