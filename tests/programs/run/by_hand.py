"""Trains a recurrent cell without an optimizer."""

import torch

cell, kept = torch.nn.Linear(32, 32), []
for _ in range(5):
    state = torch.ones(32)
    for _ in range(8):
        state = cell(state).tanh()
    state.sum().backward()
    with torch.no_grad():
        for weight in cell.parameters():
            weight -= weight.grad
    kept.append(torch.ones(1000))  # kept
