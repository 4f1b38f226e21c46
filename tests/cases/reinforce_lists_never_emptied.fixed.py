# %%
import torch
from torch import nn

# %% check
pi = nn.Linear(3, 2)
opt = torch.optim.SGD(pi.parameters(), 0.1)
logps, rewards = [], []
for ep in range(3):
    for t in range(4):
        d = torch.distributions.Categorical(logits=pi(torch.randn(3)))
        a = d.sample()
        logps.append(d.log_prob(a))
        rewards.append(float(a) + 1)
    opt.zero_grad()
    loss = -(torch.stack(logps) * torch.tensor(rewards)).sum()
    loss.backward()
    opt.step()
    logps.clear()
    rewards.clear()
