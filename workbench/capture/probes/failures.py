"""Logs what lies behind the errors of autograd that are not about a write or a freed graph."""

import traceback
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from workbench.capture import autograd_errors, compat
from workbench.capture.parts import Graphs, Parts
from workbench.capture.probe import Probe, RunningBackward
from workbench.capture.program.names import local_values
from workbench.trace.records import Failure, Moment
from workbench.trace.tables import NONE


class FailureProbe(Probe):
    def after_failure(self, run: RunningBackward, error: BaseException) -> None:
        reason = autograd_errors.failure_reason(error)
        if reason not in ("no_graph", "unused_input", "recomputed") or run.outer:
            return
        scopes = self._position.scopes(run.location, run.frame)
        self._graphs.name(scopes)
        failure = Failure(reason, run.moment, grad_enabled=torch.is_grad_enabled())
        if reason == "no_graph":
            outputs = [output for output in run.outputs if isinstance(output, Tensor) and not output.requires_grad]
            failure.names = scopes.names_of(outputs[:1])
        elif reason == "unused_input":
            unused = [tensor for tensor in run.inputs if isinstance(tensor, Tensor) and not _is_reached(tensor, run)]
            failure.names = scopes.names_of(unused[:1])
            failure.nodes = tuple(node for tensor in unused if (node := _id_of(self._graphs, tensor)) is not None)
        else:
            _compare_recomputation(failure, run, error)
        self._log.notes.failure = failure


def log_unfinished_reduction(parts: Parts, error: BaseException, site: int) -> None:
    """Log the parameters for whose gradients a DistributedDataParallel was still waiting when it raised."""
    wrapper = _innermost_variable(error, DistributedDataParallel)
    if wrapper is None:
        return
    records = parts.log.notes.weights
    trainable = [parameter for parameter in wrapper.parameters() if parameter.requires_grad]
    weights = [parts.graphs.weights.add(parameter, compat.storage_of(parameter)) for parameter in trainable]
    weights = [weight for weight in weights if weight != NONE]
    last_backward = max((records[weight].last_gradient for weight in weights), default=0)
    missed = tuple(~weight for weight in weights if records[weight].last_gradient < last_backward)
    parts.log.notes.failure = Failure("unreduced", Moment(parts.log.now(), site), nodes=missed)


def _is_reached(tensor: Tensor, run: RunningBackward) -> bool:
    if tensor.grad_fn is None:
        return any(leaf.tensor is tensor for leaf in run.graph.walk.held_leaves)
    nodes = [node for node in run.graph.walk.ids if node is not tensor.grad_fn]
    consumed = (below for node in nodes for below, _ in node.next_functions)
    return tensor.grad_fn in run.roots or any(below is tensor.grad_fn for below in consumed)


def _id_of(graphs: Graphs, tensor: Tensor) -> int | None:
    """Return the id of a tensor's node, or of its leaf."""
    if tensor.grad_fn is not None:
        return graphs.nodes.log_graph(tensor.grad_fn)
    weight = graphs.weights.add(tensor, compat.storage_of(tensor))
    return None if weight == NONE else ~weight


def _compare_recomputation(failure: Failure, run: RunningBackward, error: BaseException) -> None:
    """Note the first saved tensor that a checkpoint's second run gave another shape or type, and who saved it."""
    checkpoint = _innermost_variable(error, compat.CheckpointFrame)
    if checkpoint is None:
        return
    placeholder, first, second = compat.first_recomputed_difference(checkpoint)
    failure.before = _described(first)
    failure.after = _described(second)
    savers = (own_id for node, own_id in run.graph.walk.ids.items() if compat.has_saved(node, placeholder))
    failure.nodes = tuple(savers)[:1]


def _described(metadata: dict[str, Any]) -> str:
    """Return 'float32 [2, 3] on cpu', or '' if nothing is known."""
    if not metadata:
        return ""
    dtype = str(metadata["dtype"]).removeprefix("torch.")
    return f"{dtype} {list(metadata['shape'])} on {metadata['device']}"


def _innermost_variable(error: BaseException, kind: type) -> Any:
    """Return the last `self` of this class among the frames that an error has passed through."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    owners = (local_values(frame).get("self") for frame in reversed(frames))
    return next((owner for owner in owners if issubclass(type(owner), kind)), None)
