"""A norm layer updates its statistics without detaching, so they chain every step's graph."""

import sys

import torch
from torch import nn

FIXED = "fixed" in sys.argv[1:]


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("spread", torch.ones(width))

    def forward(self, x):
        with torch.set_grad_enabled(not FIXED):
            self.spread = 0.9 * self.spread + 0.1 * x.var(0)  # cause
        return nn.functional.layer_norm(x, x.shape[1:])


model = nn.Sequential(nn.Linear(64, 1024), Norm(1024), nn.Linear(1024, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(8):
    model(torch.randn(512, 64)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
