"""Validation runs without no_grad, and a running sum keeps every batch's graph."""

import sys

import torch
from torch import nn

FIXED = "fixed" in sys.argv[1:]
model = nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 1))
optimizer = torch.optim.Adam(model.parameters())


def validate():
    total = torch.zeros(())
    model.eval()
    with torch.set_grad_enabled(not FIXED):  # cause
        for _ in range(10):
            total = total + model(torch.randn(256, 64)).abs().mean()
    model.train()
    return float(total.detach())


for _ in range(6):
    model(torch.randn(256, 64)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    validate()
