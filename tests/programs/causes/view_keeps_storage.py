"""Each collected feature is a view, which keeps its batch's whole hidden state alive."""

import sys

import torch
from torch import nn

FIXED = "fixed" in sys.argv[1:]
encoder = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 256)).eval()
features = []
with torch.no_grad():
    for _ in range(20):
        first = encoder(torch.randn(8, 197, 32))[:, 0]  # cause
        features.append(first.clone() if FIXED else first)
print(torch.cat(features).shape)
