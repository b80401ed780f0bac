"""The model and the training step of the scripts in this folder, which know nothing of memprof."""

import torch
from torch import nn

torch.manual_seed(0)
torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
optimizer = torch.optim.Adam(model.parameters())


def step(batch=64, forward=model):
    loss = forward(torch.randn(batch, 256)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()
