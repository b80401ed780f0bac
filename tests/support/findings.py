"""Recording small programs, and picking among their findings."""

import gc
import re

import pytest
import torch
from torch import nn

import memprof
from memprof.readers.live.torch_versions import CAN_READ_SAVED_TENSORS
from memprof.units import parse_size
from tests.support.runs import profiled

reads_graphs = pytest.mark.skipif(
    not CAN_READ_SAVED_TENSORS, reason="this torch hides saved tensors"
)


def recorded(work, times=1, recorder=memprof.record):
    gc.collect()
    return memprof.categorize(profiled(work, times, recorder))


def of_kind(profile, *kinds):
    table = profile.findings()
    return list(table[table["kind"].isin(kinds)].itertuples())


def mlp(width=512):
    return nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.Linear(width, width))


def trainer(model, loss):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def promised(row):
    return parse_size(re.search(r"(?:by|at most) ([\d.]+ \w+)", row.fix)[1])
