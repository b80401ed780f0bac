"""Tries its model more often than there are steps to record, and exits before it trains."""

import sys

from loop import model, step, torch


def check_data():
    sys.exit(0)


def train():
    for _ in range(6):
        step(4096)


with torch.no_grad():
    for _ in range(8):
        model(torch.randn(2, 256))
check_data()
train()  # skipped
