"""Each step has 30 passes, which is more than is recorded of it."""

import torch
from loop import model, optimizer

for _ in range(3):
    for _ in range(30):
        x = model(torch.randn(64, 256))
        for _ in range(150):
            x = x.tanh()
        x.sum().backward()
    optimizer.step()
    optimizer.zero_grad()
