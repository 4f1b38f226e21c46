# story: A GAN steps its generator first, and then trains the critic on the same fake batch without detaching it.
# expect: freed
# %%
import torch
import torch.nn.functional as F
from torch import nn

# %% check
G = nn.Sequential(nn.Linear(2, 3), nn.Tanh())
D = nn.Linear(3, 1)
og, od = torch.optim.SGD(G.parameters(), 0.1), torch.optim.SGD(D.parameters(), 0.1)
for _ in range(3):
    fake = G(torch.randn(4, 2))
    og.zero_grad()
    F.softplus(-D(fake)).mean().backward()  # @write
    og.step()
    od.zero_grad()
    (F.softplus(D(fake)).mean() + F.softplus(-D(torch.randn(4, 3))).mean()).backward()
    od.step()
