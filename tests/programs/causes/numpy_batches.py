"""Every batch, made from NumPy, stays in a list."""

import sys

import numpy as np
import torch
from torch import nn

FIXED = "fixed" in sys.argv[1:]
model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
seen = []
for _ in range(8):
    batch = torch.from_numpy(np.ones((1024, 256), "f4"))
    seen.append(len(batch) if FIXED else batch)  # cause
    model(batch).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
