"""Forks a loader's workers in each epoch, and works hard in Python between two steps."""

import sys

from loop import model, optimizer, torch
from torch.utils.data import DataLoader


class Data:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        assert not torch.autograd._profiler_enabled() and sys.getprofile() is sys.gettrace() is None
        return torch.full([256], float(index))


kept = []
for _ in range(4):
    for batch in DataLoader(Data(), 4, num_workers=1):
        result = model(batch)
        kept.append(result.detach())
        total = sum(abs(index) for index in range(100_000))
        assert not torch.autograd._profiler_enabled()
        result.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
print(kept[-1].sum().item())
