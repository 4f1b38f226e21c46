# %%
import torch
from torch import nn


# %% check
class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * ctx.x**2 * g


lin = nn.Linear(3, 3)
h = lin(torch.randn(2, 3))
y = Cube.apply(h)
h = h.relu()
(y + h).sum().backward()
