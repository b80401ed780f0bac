"""A script that knows nothing of memprof. Its arguments: a number of steps, and what to do."""

from __future__ import annotations

import os
import sys

import torch

steps, mode = int(sys.argv[1]), sys.argv[2]
model, x = torch.nn.Sequential(torch.nn.Linear(100, 200)), torch.ones(8, 100)
if mode == "ddp":
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = None if mode == "infer" else torch.optim.Adam(model.parameters())
os.chdir(os.path.dirname(__file__))
with torch.profiler.record_function("all"):
    for _ in range(steps):
        loss = model(x).sum()
        if mode == "oom":
            torch.empty(1 << 60, dtype=torch.uint8)
        if optimizer:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
if mode == "late":
    raise ValueError
print("finished as", __name__, sys.argv[3:])
sys.exit(7 if mode == "exit" else 0)
