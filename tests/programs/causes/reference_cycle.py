"""An object lists its own bound method as a callback, so its tensor waits for the collector."""

import sys

import torch
from torch import nn

FIXED = "fixed" in sys.argv[1:]


class Pending:
    def __init__(self, value):
        self.value = value
        self.callbacks = [torch.relu if FIXED else self.finish]  # cause

    def finish(self, value):
        return torch.relu(value)

    def wait(self):
        return self.callbacks[0](self.value)


table, head = nn.Embedding(100, 256), nn.Linear(256, 1)
optimizer = torch.optim.SGD([*table.parameters(), *head.parameters()], lr=0.01)
for _ in range(40):
    head(Pending(table(torch.randint(100, (2048,)))).wait()).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
