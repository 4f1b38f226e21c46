# story: A checkpointed function reads a scale that decays between the forward pass and its recomputation.
# expect: silent
# tensor: scale
# %%
import torch
from torch import nn

# %% check
from torch.utils.checkpoint import checkpoint

lin = nn.Linear(3, 3)
scale = torch.ones(3)


def block(x):
    return torch.tanh(lin(x) * scale)  # @save


y = checkpoint(block, torch.randn(2, 3), use_reentrant=False)  # @save
scale.mul_(0.5)  # @write
y.sum().backward()
