# story: A replay memory stores each action in a dataclass, graph and all.
# expect: leak
# %% check
from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Step:
    s: torch.Tensor
    a: torch.Tensor


actor = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
memory = []
for _ in range(25):
    s = torch.randn(4)
    a = actor(s)
    memory.append(Step(s, a))  # @carry
