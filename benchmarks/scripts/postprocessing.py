"""Millions of Python calls right after a recorded pass."""

import torch

model = torch.nn.Linear(4, 4)
scores = model(torch.ones(4)).tolist()
print(sum(max(scores) * abs(index) for index in range(5_000_000)))
