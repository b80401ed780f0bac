"""Leaks that do not grow by the same amount in each training step."""

import gc

import pytest
import torch
from torch import nn

from memprof.units import format_size
from tests.support import MIB
from tests.support.findings import of_kind, recorded, trainer

pytestmark = pytest.mark.usefixtures("alone")


def test_models_that_their_own_hooks_keep_in_a_cycle():
    class Hooked(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(512, 512, bias=False))
            self.register_forward_hook(lambda *_: setattr(self, "has_run", True))

    @torch.no_grad()
    def make_models():
        for _ in range(5):
            model = Hooked()
            model(torch.ones(1, 512))
        gc.collect(1)  # as Python does by itself at some point

    gc.disable()
    try:
        profile = recorded(make_models)
    finally:
        gc.enable()
    (found,) = of_kind(profile, "leak")
    assert 4 * MIB <= found.bytes <= 5 * MIB
    assert "gc.collect()" in found.fix and "optimizer" not in found.fix


def test_a_leak_that_one_step_adds_most_of_gives_its_total():
    model, kept = nn.Linear(32, 256), []
    step = trainer(model, lambda: model(torch.ones(1, 32)).sum())

    def train():
        for number in range(7):
            kept.append(torch.ones(MIB if number == 2 else 256))
            step()

    (found,) = of_kind(recorded(train), "leak")
    assert f"1.00 KiB more each step and {format_size(4 * MIB + 5 * 1024)[:3]}" in found.message
