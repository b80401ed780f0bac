"""No optimizer. Each request keeps 64 KiB. Its arguments: requests, and layers."""

import sys

import torch

requests, layers = map(int, sys.argv[1:])
model = torch.nn.Sequential(*[torch.nn.Linear(64, 64) for _ in range(layers)]).eval()
results = []
with torch.no_grad():
    for _ in range(requests):
        results.append(model(torch.ones(256, 64)))  # kept
results.clear()
