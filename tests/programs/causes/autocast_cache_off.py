"""With autocast's cache off, each loop iteration casts one weight again, and backward keeps it."""

import sys

import torch
from torch import nn

FIXED = "fixed" in sys.argv[1:]
cell = nn.Linear(512, 512)
optimizer = torch.optim.SGD(cell.parameters(), lr=0.01)
for _ in range(6):
    state = torch.randn(2, 512)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=FIXED):  # cause
        for _ in range(32):
            state = torch.tanh(cell(state))
    state.float().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
