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
    F.softplus(-D(fake)).mean().backward()
    og.step()
    od.zero_grad()
    (F.softplus(D(fake.detach())).mean() + F.softplus(-D(torch.randn(4, 3))).mean()).backward()
    od.step()
