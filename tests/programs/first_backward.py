"""The first backward pass of a process, whose thread the Python tracer has not met.

It prints the modules of the recomputed results, and of their gradients.
"""

import os

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import memprof
from tests.support.gpu import device

device()
model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(2))).cuda()
with memprof.record() as recording:
    x = torch.ones(32, 64, device="cuda", requires_grad=True)
    for layer in model:
        x = checkpoint(layer, x, use_reentrant=True)
    x.sum().backward()
rows = memprof.categorize(recording).allocations.query("phase == 'backward'")
for name in ("aten::tanh", "aten::tanh_backward"):
    print(*rows.loc[rows["op"] == name, "module"], flush=True)
os._exit(0)  # the simulated device does not outlive the interpreter's teardown
