"""Evaluation joins every batch's full logits, although the metric needs only their argmax."""

import sys

import torch
from torch import nn

FIXED = "fixed" in sys.argv[1:]
model = nn.Sequential(nn.Embedding(4000, 32), nn.Linear(32, 4000))
optimizer = torch.optim.AdamW(model.parameters())


def evaluate():
    gathered = None
    with torch.no_grad():
        for _ in range(16):
            out = model(torch.randint(4000, (256,)))
            if FIXED:
                out = out.argmax(-1)
            gathered = out if gathered is None else torch.cat([gathered, out])  # cause
    return len(gathered)


for _ in range(10):
    ids = torch.randint(4000, (256,))
    nn.functional.cross_entropy(model(ids), ids).backward()
    optimizer.step()
    optimizer.zero_grad()
print(evaluate())
