"""What a trial needs of torch: a fixed random state, and a backward that cannot be affected by any write."""

from contextlib import AbstractContextManager
from typing import Any

import torch


def seed(value: int) -> None:
    torch.manual_seed(value)


def as_array(tensor: torch.Tensor) -> Any:
    tensor = tensor.detach().to_dense().cpu()
    return (tensor.resolve_conj() if tensor.is_complex() else tensor.double()).numpy().copy()


def copying_saves() -> AbstractContextManager[None]:
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor)
