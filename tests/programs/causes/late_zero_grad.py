"""zero_grad comes after forward, so the last step's gradients sit beside the activations."""

import sys

import torch
from torch import nn

FIXED = "fixed" in sys.argv[1:]
model = nn.Sequential(*[nn.Sequential(nn.Linear(384, 384), nn.GELU()) for _ in range(16)])
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(6):
    if FIXED:
        optimizer.zero_grad()
    loss = model(torch.randn(256, 384)).mean()
    optimizer.zero_grad()  # cause
    loss.backward()
    optimizer.step()
