"""A hook and a list each keep a tensor made on the same line."""

import sys

import torch
from torch import nn

FIXED = "fixed" in sys.argv[1:]
model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


class Tracker:
    features = []  # noqa: RUF012


def keep(module, inputs, output):
    Tracker.features.append(output.shape if FIXED else output.detach())  # cause


model[1].register_forward_hook(keep)
outputs = []
for _ in range(8):
    out = model(torch.randn(512, 256))
    outputs.append(out.mean().item() if FIXED else out.detach())  # cause
    out.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
