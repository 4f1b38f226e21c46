"""The private parts of PyTorch that the recorder leans on. No other module names one.

`self_check.py` tries out those that can be done without, and docs/limits.md names the versions that have been run.
"""

import contextlib
import dis
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar

import torch
import torch._dynamo.compiled_autograd
import torch._dynamo.eval_frame
import torch.utils._device
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import _CheckpointFrame

from workbench.capture.autograd_errors import STALE_ERROR
from workbench.capture.compat import layouts

Node = Any
"""An autograd node. Its classes are generated at run time and share no base."""

_C: Any = torch._C
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])

Capability = Literal["saved_tensors", "shapes", "aliases"]
missing: set[Capability] = set()
"""What the self-check has found not to work in this release."""
_SHOWS_SAVES = hasattr(_C._autograd.SavedTensor, "unpack_hook")
_layouts = layouts.SavedTensorReader()

TORCH_FOLDER = str(Path(torch.__file__).parent)
_OPTIMIZER_FOLDER = str(Path(TORCH_FOLDER, "optim"))
_OPTIMIZER_MODULES = [
    name.removeprefix("torch.optim.") for name in list(sys.modules) if name.startswith("torch.optim.")
]
AccumulateGrad: type = _C._functions.AccumulateGrad
CopySlices: type = _C._functions.CopySlices
CustomNode: type = _C._FunctionBase
TensorBase: type = _C.TensorBase
CheckpointFrame: type = _CheckpointFrame
BatchNorm = _BatchNorm
Dropout = _DropoutNd

next_sequence_nr: Callable[[], int] = _C._autograd._get_sequence_nr
sequence_nr_of: Callable[[Node], int] = operator.methodcaller("_sequence_nr")
counted_version: Callable[[Tensor], int] = operator.attrgetter("_version")
"""This is `version_of`, for a tensor that is known not to be from inference mode."""
viewed_tensor: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
is_view: Callable[[Tensor], bool] = operator.methodcaller("_is_view")
identity_of: Callable[[Tensor | torch.UntypedStorage], int] = operator.attrgetter("_cdata")
"""The address of the C++ object, which outlasts any one Python object for it."""
sparse_values: Callable[[Tensor], Tensor] = operator.methodcaller("_values")
sum_of: Callable[[Tensor], Tensor] = _C.TensorBase.sum
item_of: Callable[[Tensor], float] = _C.TensorBase.item
"""These two pass neither a wire nor a wrapper that the program has put on `Tensor`."""
norms_of: Callable[[list[Tensor], float], Sequence[Tensor]] = torch._foreach_norm
is_in_bad_cuda_fork: Callable[[], bool] = torch.cuda._is_in_bad_fork
_use_count: Callable[[int], int] = getattr(_C, "_storage_Use_Count", layouts.use_count)
in_func_transform: Callable[[], bool] = _C._are_functorch_transforms_active
has_storage: Callable[[Tensor], bool] = _C._has_storage
forward_ad_is_on: Callable[[], bool] = _C._is_fwd_grad_enabled
address_of: Callable[[Tensor], int] = _C._storage_address
"""This is `storage_of`, for a tensor that is known to have a storage."""
is_jit_tracing: Callable[[], bool] = _C._is_tracing
_is_transformed: Callable[[Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
_is_functional: Callable[[Tensor], bool] = torch._is_functional_tensor
modes_are_on: Callable[[], bool] = _C._is_torch_function_mode_enabled
torch_function_is_off: Callable[[], bool] = _C._is_torch_function_all_disabled
no_torch_function: Callable[[], contextlib.AbstractContextManager[None]] = _C.DisableTorchFunction
"""Hides our reading of a tensor's attributes from function modes and tensor subclasses."""

ENGINE_ENTRY = (torch.autograd, "_engine_run_backward")
BACKWARD_FILES = {torch.autograd.__file__, torch.overrides.__file__, torch._tensor.__file__}
"""A call of `backward` or of `autograd.grad` passes through these on its way to that."""
BUFFER_BROADCAST = (torch.nn.parallel.DistributedDataParallel, "_sync_buffers")
DEVICE_MODE_EXIT = (torch.utils._device.DeviceContext, "__exit__")
INNER_FUNCTIONS = {torch._VF: _C._VariableFunctions, _C._nn: _C._nn}
"""The modules through which `torch.nn.functional` reaches some operations, each with what has its functions."""
COMPILER_SWITCH = (torch._dynamo.eval_frame, "_maybe_set_eval_frame")
COMPILED_CALL = "_TorchDynamoContext.__call__.<locals>."
"""How the name of the function begins that throws that switch on the way into a compiled region, and again on the way out."""
COMPILER_PACKAGE = "_dynamo"
STATE_DICT_FUNCTION = "_save_to_state_dict"
FLATTEN_WEIGHTS = "_cudnn_rnn_flatten_weight"
PARAMETERS, BUFFERS, CHILDREN, FORWARD_HOOKS = "_parameters", "_buffers", "_modules", "_forward_hooks"
"""The attributes in which a module registers these."""
RECURRENT_INTERNALS = {"_flat_weights", "_flat_weight_refs", "_all_weights"}
CUSTOM_FUNCTION = ("function.py", "apply")
CHECKPOINT = ("checkpoint.py", "checkpoint")
REENTRANT_CHECKPOINT = ("checkpoint.py", "forward")
LOSS_SCALING = ("grad_scaler.py", "scale")
PARALLEL_APPLY: types.CodeType = torch.nn.parallel.parallel_apply.__code__
MODULE_CALL = ("module.py", "_call_impl")
MODULE_ENTRY: types.CodeType = torch.nn.Module._wrapped_call_impl.__code__
"""The code of `Module.__call__`, whose variables are `self`, `args` and `kwargs`."""
NOTABLE_FUNCTIONS = {CUSTOM_FUNCTION, CHECKPOINT, REENTRANT_CHECKPOINT, LOSS_SCALING, MODULE_CALL}
"""The functions of torch, by file and name, of which the recorder asks whether they are running."""
OVERRIDES = {("sharded_grad_scaler.py", "scale"): LOSS_SCALING}
"""The functions of torch that take the place of one of those, without calling it."""


def _has_saved_tensor_hooks(ignore_is_tracing: bool) -> bool:
    """Before torch 2.8 this shows only in that they cannot be forbidden while there are any."""
    if not _C._autograd._saved_tensors_hooks_is_enabled():
        return False
    try:
        _C._autograd._saved_tensors_hooks_disable("")
    except RuntimeError:
        return True
    finally:
        _C._autograd._saved_tensors_hooks_enable()
    return False


saved_tensor_hooks: Callable[[bool], object] = getattr(
    _C._autograd, "_top_saved_tensors_default_hooks", _has_saved_tensor_hooks
)


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Torch leaves the user's hooks out while it takes itself to be tracing."""
    was_tracing = _C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        yield
    finally:
        _C._autograd._saved_tensors_hooks_set_tracing(was_tracing)


def enters_engine(frame: types.FrameType) -> bool:
    """Return whether a frame is that of torch's function which hands a backward to the engine."""
    return frame.f_code.co_name == ENGINE_ENTRY[1] and frame.f_code.co_filename.startswith(TORCH_FOLDER)


def engine_arguments(variables: Mapping[str, Any]) -> tuple[Any, ...] | None:
    """Return what the engine was given, from the variables of such a frame, unless they have been cleared."""
    return (variables["t_outputs"], *variables["args"]) if "t_outputs" in variables else None


def isolated(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Hide a function's computations from autograd, autocast and the user's modes.

    This is no context manager, and does without `torch.no_grad`: an interrupt can end an `__exit__` that is written in Python
    before it has done anything, which would leave the user's kernel with all these switched off.
    """

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        was_enabled = torch.is_grad_enabled()
        with no_torch_function(), _C._DisableTorchDispatch(), _C._DisableFuncTorch(), _C._DisableAutocast():
            try:
                _C._set_grad_enabled(False)
                return function(*args, **kwargs)
            finally:
                _C._set_grad_enabled(was_enabled)

    return call


def not_interrupted_on_entry(function: _Function) -> _Function:
    """Keep Python from acting on a waiting interrupt as a function begins. It then does so at the function's first call.

    A function's first instruction checks for one, unless its argument says that the function resumes after an `await`.
    """
    instructions = function.__code__.co_code
    if instructions[0] == dis.opmap["RESUME"]:
        function.__code__ = function.__code__.replace(co_code=bytes([instructions[0], 3]) + instructions[2:])
    return function


def storage_of(tensor: Tensor) -> int:
    """Return a number that identifies a tensor's memory while that is alive, or 0 if it has no storage."""
    try:
        return _C._storage_address(tensor)
    except (RuntimeError, NotImplementedError):
        return 0


def is_wrapper(tensor: Tensor) -> bool:
    """Return whether the tensor's own storage is a sham: its values live in other tensors, or are implied."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return True
    return _is_transformed(tensor) or _is_functional(tensor) or tensor._is_zerotensor()


def is_one_readable_piece(tensor: Tensor) -> bool:
    """Return whether the values of a tensor that is no subclass fill one stretch of real memory.

    This is a quicker `can_read_values` for the usual tensor. A sham storage has no address.
    """
    try:
        storage = tensor.untyped_storage()
        end = tensor.storage_offset() * tensor.itemsize + tensor.nbytes
        return tensor.is_contiguous() and 0 < end <= storage.nbytes() and storage.data_ptr() != 0
    except (RuntimeError, NotImplementedError):  # sparse, nested, or inside a transform
        return False


def have_memory(tensors: Sequence[Tensor]) -> bool:
    """Return whether some tensors that are no subclasses all lie in real memory. A freed or sham storage has no address."""
    try:
        return all(map(torch.UntypedStorage.data_ptr, map(Tensor.untyped_storage, tensors)))
    except (RuntimeError, NotImplementedError):  # sparse, or inside a transform
        return False


class WeakStorage:
    """Keeps `storage_of(tensor)` from being reused, without keeping the memory.

    This is torch's `StorageWeakRef`, but with a finalizer that is not written in Python, where an interrupt would be lost.
    """

    __slots__ = ("__del__", "address")

    def __init__(self, tensor: Tensor) -> None:
        self.address: int = _C.StorageBase._weak_ref(tensor.untyped_storage())
        self.__del__ = functools.partial(_C.StorageBase._free_weak_ref, self.address)

    def expired(self) -> bool:
        return _C.StorageBase._expired(self.address)


def gradient_of(tensor: Tensor) -> Tensor | None:
    """Return a tensor's `.grad`. A parameter that was written to may no longer be a leaf, and asking it would warn."""
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None


def storage_if_alive(weak_storage: WeakStorage) -> torch.UntypedStorage | None:
    return torch.UntypedStorage._new_with_weak_ptr(weak_storage.address)


def has_other_aliases(tensor: Tensor) -> bool:
    """Return whether some tensor besides this one and its base shares the memory."""
    if "aliases" in missing:
        return True  # the values are then compared, which is only slower
    # A storage's Python object counts as a user from the time it is first asked for, so it is asked for here.
    held = tensor.untyped_storage()
    return _use_count(held._cdata) > 2 + tensor._is_view()


def version_of(tensor: Tensor) -> int:
    """Return a tensor's version, or -1 for an inference tensor, which has none."""
    try:
        return tensor._version
    except RuntimeError:
        return -1


def base_of(tensor: Tensor) -> Tensor:
    base = tensor._base
    return tensor if base is None else base


def node_of(tensor: Tensor) -> Node | None:
    """Return a tensor's `grad_fn`, or that of its base if it is a view that has been written to.

    Asking such a view itself would make a node, or raise.
    """
    base = tensor._base
    if base is None or version_of(tensor) <= 0:
        return tensor.grad_fn
    return base.grad_fn


def view_kind(tensor: Tensor) -> str:
    """Return how a view was made: DEFAULT, MULTI_OUTPUT_NODE, NO_GRAD_MODE, INFERENCE_MODE or IN_CUSTOM_FUNCTION."""
    return _C._autograd._get_creation_meta(tensor).name if tensor._is_view() else ""


@functools.lru_cache(maxsize=1_024)
def is_custom_forward(code: types.CodeType) -> bool:
    """Return whether the code is the `forward` of a subclass of `torch.autograd.Function`."""
    if code.co_name != "forward" or code.co_varnames[:1] == ("self",):
        return False
    kinds: list[type] = [torch.autograd.Function]
    for kind in kinds:
        kinds += kind.__subclasses__()
        if getattr(inspect.unwrap(kind.forward), "__code__", None) == code:  # type: ignore[attr-defined]
            return True
    return False


def inside_backward() -> bool:
    return _C._current_graph_task_id() != -1


def is_rewritten_by_compiler(code: types.CodeType) -> bool:
    """Return whether `torch.compile` has made this code from one of the user's functions, or from the rest of one."""
    return code in torch._dynamo.utils.orig_code_map or code.co_name.startswith("torch_dynamo_resume_in")


def backward_is_compiled() -> bool:
    """Return whether compiled autograd is on. It traces the hooks on nodes instead of calling them."""
    return torch._dynamo.compiled_autograd.compiled_autograd_enabled


def uses_gpu() -> bool:
    return torch.cuda.is_initialized()


def is_capturing_graph() -> bool:
    """Return whether a CUDA graph is being captured. Reading a value or asking about an event is an error then."""
    return uses_gpu() and torch.cuda.is_current_stream_capturing()


def end_of_queued_work(device: torch.device) -> "torch.cuda.Event | None":
    """Return an event that tells when a GPU has done what was asked of it so far, or None for another device."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


def local_shard(tensor: Tensor) -> Tensor | None:
    """Return this rank's part of a DTensor, or None for another tensor."""
    module = sys.modules.get("torch.distributed.tensor")
    is_distributed = module is not None and isinstance(tensor, module.DTensor)
    return tensor._local_tensor if is_distributed else None  # type: ignore[attr-defined]


def sharded_parameters() -> dict[int, Tensor]:
    """Return the parameters that `fully_shard` has split, by the id of the whole copy that stands for each in a graph."""
    registry = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", None)
    if not registry:
        return {}
    found = {}
    for reference in list(registry.values()):
        state = reference()
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        for group in groups:
            for parameter in getattr(group, "fsdp_params", ()):
                if hasattr(parameter, "_unsharded_param"):
                    found[id(parameter._unsharded_param)] = parameter.sharded_param
    return found


def debugger_is_attached() -> bool:
    """Return whether a debugger uses `sys.monitoring`, in which case it does not show in `sys.gettrace()`."""
    monitoring = getattr(sys, "monitoring", None)
    return monitoring is not None and monitoring.get_tool(monitoring.DEBUGGER_ID) is not None


_FLAT_WEIGHTS = {("CudnnRnnBackward0", "result4"), ("MiopenRnnBackward0", "result4")}
"""These slots hold all of a recurrent layer's weights as one nameless buffer. The node also saves them one by one."""
_slots: dict[type, list[tuple[str, str]]] = {}


def saved_slots(node: Node) -> list[tuple[str, str]]:
    """Return each name under which this kind of node saves tensors, with the attribute that gives them unchecked."""
    kind = type(node)
    if kind not in _slots and issubclass(kind, CustomNode):
        kind = CustomNode  # the user's class may be short-lived, and may hold tensors
    if kind not in _slots:
        attributes = [name for name in dir(kind) if name.startswith("_raw_saved_")]
        slots = [(name.removeprefix("_raw_saved_"), name) for name in attributes]
        _slots[kind] = [(slot, name) for slot, name in slots if (kind.__name__, slot) not in _FLAT_WEIGHTS]
    return _slots[kind]


def unpack_error(node: Node, slot: str) -> str:
    """Return the error that backward would raise on reading a slot, or ''. This runs unpack hooks."""
    try:
        getattr(node, "saved_tensors" if isinstance(node, CustomNode) else f"_saved_{slot}")
    except RuntimeError as error:
        return str(error)
    return ""


def is_stale_item(node: Node, slot: str, position: int) -> bool | None:
    """Return whether one tensor of a stale slot is itself stale, or None if torch cannot unpack it alone."""
    raw = getattr(node, f"_raw_saved_{slot}")
    if type(raw) is not tuple or len(raw) == 1:
        return True
    if not _SHOWS_SAVES:
        return version_of(_layouts.packed(raw[position]).data) != layouts.saved_version(raw[position])
    if not hasattr(raw[position], "unpack"):
        return None
    try:
        raw[position].unpack()
    except RuntimeError as error:
        return True if STALE_ERROR in str(error) else None  # an output cannot be unpacked without its node
    return False


def first_recomputed_difference(checkpoint: Any) -> tuple[object, dict[str, Any], dict[str, Any]]:
    """Return a `CheckpointFrame`'s placeholder for the first save that differs, and its metadata in both runs.

    If the runs differ only in how much they saved, return some placeholder and no metadata.
    """
    alive = [(holder(), first) for holder, first in zip(checkpoint.weak_holders, checkpoint.x_metadatas, strict=True)]
    alive = [(placeholder, first) for placeholder, first in alive if placeholder is not None]
    for placeholder, first in alive:
        for task, handle in placeholder.handles.items():
            tensor = None if handle is None else checkpoint.recomputed[task].get(handle)
            if tensor is not None and checkpoint.metadata_fn(tensor) != first:
                return placeholder, first, checkpoint.metadata_fn(tensor)
    return alive[-1][0] if alive else object(), {}, {}


def raw_saves(node: Node) -> Iterator[tuple[str, int, Any]]:
    """Yield each `SavedTensor` of a node, still packed, with its slot and its position within that slot."""
    if "saved_tensors" in missing:
        return
    for slot, attribute in saved_slots(node):
        try:
            raw = getattr(node, attribute)
        except RuntimeError:  # a list that a backward has freed
            continue
        for position, saved in enumerate(raw if type(raw) is tuple else (raw,)):
            if saved is not None:
                yield slot, position, saved if _SHOWS_SAVES else _layouts.packed(saved)


def prepare_to_read_saves() -> bool:
    """Return whether `raw_saves` can be used. This has to be called first."""
    return _SHOWS_SAVES or _layouts.are_as_expected()


def checkpoint_inputs(node: Node) -> list[Tensor]:
    """Return what a checkpoint keeps in place of a node's saves. Its hook has the `CheckpointFrame` in its closure."""
    hooks = [saved.unpack_hook for _, _, saved in raw_saves(node)][:1]
    cells = [cell for hook in hooks if _is_from_torch(hook) for cell in hook.__closure__ or ()]
    frames: list[Any] = [cell.cell_contents for cell in cells if type(cell.cell_contents) is CheckpointFrame]
    if not frames:
        return []
    if hasattr(frames[0], "saved_args"):
        inputs = [saved for saved in frames[0].saved_args if isinstance(saved, _C._autograd.SavedTensor)]
    else:  # older releases have a custom function save them
        saver = frames[0].input_saver.grad_fn
        inputs = [saved for _, _, saved in raw_saves(saver)] if saver else []
    return [saved.data for saved in inputs if isinstance(saved.data, Tensor)]


def _is_from_torch(function: object) -> bool:
    return isinstance(function, types.FunctionType) and function.__code__.co_filename.startswith(TORCH_FOLDER)


def shape_of_result(node: Node) -> list[int]:
    """Return the shape of a node's first result. It is empty where that is not a list of plain numbers."""
    results = () if "shapes" in missing else node._input_metadata
    shape = list(results[0].shape) if results and not results[0].is_nested_tensor else []
    return shape if all(type(length) is int for length in shape) else []


def saved_axes(node: Node) -> list[int]:
    """Return the axes that an operation ran over. Torch gives a negative one as a huge unsigned number."""
    saved = getattr(node, "_saved_dim", ())
    axes = saved if isinstance(saved, tuple) else (saved,)
    return [axis - (1 << 64) if axis >= 1 << 63 else axis for axis in axes]


def ran_in_training(node: Node) -> bool:
    return getattr(node, "_saved_training", False)


def custom_function_of(node: Node) -> type | None:
    return getattr(node, "_forward_cls", None)


def has_saved(node: Node, placeholder: object) -> bool:
    """Return whether a node keeps this result of a pack hook in place of a saved tensor."""
    return any(saved.data is placeholder for _, _, saved in raw_saves(node))


def modes() -> list[TorchFunctionMode]:
    """Return the active function modes, from the bottom of their stack to the top."""
    return [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())]


def _set_modes(stack: list[TorchFunctionMode]) -> None:
    for _ in range(_C._len_torch_function_stack()):
        _C._pop_torch_function_stack()
    for mode in stack:
        _C._push_on_torch_function_stack(mode)


def insert_mode(mode: TorchFunctionMode) -> bool:
    """Put a mode beneath the user's, which come and go from the top. Return False if it was there already."""
    if not _C._len_torch_function_stack():
        _C._push_on_torch_function_stack(mode)
        return True
    stack = modes()
    if mode in stack:
        return False
    # The mode of `set_default_device` insists on the very bottom.
    device_mode = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    position = 1 if stack[0] is device_mode else 0
    stack.insert(position, mode)
    _set_modes(stack)
    return True


def remove_mode(mode: TorchFunctionMode) -> bool:
    """Take a mode out of the stack, wherever it is. Return whether it was there."""
    if not _C._len_torch_function_stack():
        return False
    top = _C._pop_torch_function_stack()
    if top is mode:
        return True
    _C._push_on_torch_function_stack(top)
    stack = modes()
    if mode not in stack:
        return False
    _set_modes([other for other in stack if other is not mode])
    return True


def remove_mode_soon(mode: TorchFunctionMode) -> None:
    """Take a mode off this thread once its running `__torch_function__` has returned, since torch puts it back then."""

    def on_next_call(*_: object) -> None:
        if remove_mode(mode):
            sys.setprofile(None)

    if sys.getprofile() is None:
        sys.setprofile(on_next_call)


def optimizer_functions() -> Iterator[tuple[types.ModuleType, str]]:
    """Yield the function to which each of torch's optimizers hands its parameters, after any closure has run."""
    for name in _OPTIMIZER_MODULES:
        module = sys.modules.get(f"torch.optim.{name}")
        function = name.lstrip("_")
        if module and isinstance(getattr(module, function, None), types.FunctionType):
            yield module, function


def has_step_hooks(optimizer: Any) -> bool:
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def outside_optimizer(frame: types.FrameType) -> types.FrameType:
    """Return the outermost of the frames of torch's optimizers that lie right above this one."""
    while (caller := frame.f_back) and caller.f_code.co_filename.startswith(_OPTIMIZER_FOLDER):
        frame = caller
    return frame


def has_dispatch_modes() -> bool:
    return bool(_C._len_torch_dispatch_stack())


def register_torchscript_builtin(stand_in: Callable[..., Any], original: Callable[..., Any]) -> Callable[[], object]:
    """Let TorchScript compile `stand_in` as the builtin that it replaces. Return a function that undoes this."""
    table = torch.jit._builtins._get_builtin_table()
    if id(original) in table:
        table[id(stand_in)] = table[id(original)]
    return lambda: table.pop(id(stand_in), None)
