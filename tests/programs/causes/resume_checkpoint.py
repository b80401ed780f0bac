"""The loaded checkpoint stays in a global, so a second copy of the weights lives on."""

import io
import sys

import torch
from torch import nn

FIXED = "fixed" in sys.argv[1:]


def build():
    return nn.Sequential(*[nn.Sequential(nn.Linear(512, 512), nn.ReLU()) for _ in range(8)])


disk = io.BytesIO()
torch.save({"model": build().state_dict()}, disk)
disk.seek(0)

model = build()
saved = torch.load(disk)  # cause
model.load_state_dict(saved["model"])
if FIXED:
    del saved
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(6):
    model(torch.randn(32, 512)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
