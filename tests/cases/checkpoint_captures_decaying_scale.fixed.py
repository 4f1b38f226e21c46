# %%
import torch
from torch import nn

# %% check
from torch.utils.checkpoint import checkpoint

lin = nn.Linear(3, 3)
scale = torch.ones(3)


def block(x):
    return torch.tanh(lin(x) * scale)


y = checkpoint(block, torch.randn(2, 3), use_reentrant=False)
y.sum().backward()
scale.mul_(0.5)
