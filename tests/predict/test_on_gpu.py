"""Compares predictions from a warm recording with the simulated GPU's own counters."""

import gc
import os
from functools import partial
from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
from torch import nn

from tests.support.findings import recorded
from tests.support.gpu import device, on_gpu

pytestmark = pytest.mark.xdist_group("gpu")


def perceptron():
    widths = pairwise((700, 1500, 500, 900))
    layers = (nn.Sequential(nn.Linear(*pair), nn.GELU()) for pair in widths)
    return nn.Sequential(*layers), (200, 700)


def convolutions():
    layers = nn.Conv2d(3, 50, 5, 2), nn.ReLU(), nn.Conv2d(50, 150, 3), nn.Conv2d(150, 30, 3, 2)
    return nn.Sequential(*layers), (3, 151, 151)


def embedding_sized():
    return nn.Sequential(nn.Linear(384, 3000), nn.Linear(3000, 384)), (384,)


def run(build, size, optimizer=torch.optim.Adam, release="2.13"):
    """Records the second and third step. Returns that, the peak, and the most that was reserved."""
    gc.collect()
    with patch.dict(os.environ, MEMPROF_SIMULATE_TORCH=release):
        device().reset()
    model, shape = build()
    optimizer = optimizer(model.cuda().parameters())

    def step():
        model(torch.randn(size, *shape, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    profile = recorded(step, 2)
    return profile, torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


@pytest.mark.parametrize(
    ("build", "release"), [("perceptron", "2.13"), ("perceptron", "2.11"), ("convolutions", "2.13")]
)
@on_gpu
def test_reserved_memory_follows_the_allocators_history_and_release(build, release):
    at_size = partial(run, globals()[build], release=release)
    profile = at_size(4)[0]
    for size in (2, 7, 13):
        predicted, (_, peak, reserved) = profile.what_if(batch_scale=size / 4), at_size(size)
        assert predicted.peak().bytes == pytest.approx(peak, rel=0.002)
        # Before 2.13, cuBLASLt's workspace is taken to have a small segment to itself.
        most = predicted.fragmentation().timeline["reserved"].max()
        assert 0 <= most - reserved <= (release == "2.11") * 2**21


@pytest.mark.parametrize(
    ("name", "release"),
    [
        ("adafactor", "2.13"),
        ("adafactor", "2.15"),
        pytest.param("transformers_adafactor", "2.13", marks=pytest.mark.slow),
    ],
)
@on_gpu
def test_adafactors_reductions_and_products_have_scratch(name, release):
    optimizer = torch.optim.Adafactor
    if name != "adafactor":
        from transformers.optimization import Adafactor as optimizer

    predicted = run(embedding_sized, 2, torch.optim.SGD, release)[0].what_if(optimizer=name)
    _, peak, _ = run(embedding_sized, 2, optimizer, release)
    assert predicted.peak().bytes == pytest.approx(peak, rel=0.002)


@on_gpu
def test_autocast_keeps_a_cast_whose_block_has_padding():
    def profile(has_graph):
        gc.collect()
        device().reset()
        layer = nn.Linear(3300, 1800, bias=False).cuda()  # its cast leaves a segment's rest unsplit

        def infer():
            with torch.set_grad_enabled(has_graph), torch.autocast("cuda", torch.bfloat16):
                x = torch.ones(2, 3300, device="cuda", requires_grad=True)
                layer(x).repeat(1000, 1).float()

        return recorded(infer), torch.cuda.max_memory_allocated()

    predicted = profile(True)[0].what_if(no_grad=True)
    assert predicted.peak().bytes == pytest.approx(profile(False)[1], rel=0.002)


@on_gpu
def test_autocast_on_the_cpu_is_predicted_beside_a_gpu():
    cell, other = nn.Linear(256, 256), nn.Linear(8, 8).cuda()
    layers = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))

    def train(caches):
        other(torch.ones(2, 8, device="cuda")).sum().backward()
        state = torch.ones(2, 256)
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=caches):
            for _ in range(16):
                state = cell(state).tanh()
        state.float().sum().backward()
        cell.zero_grad()

    def infer():
        other(torch.ones(2, 8, device="cuda"))
        with torch.autocast("cpu", torch.bfloat16):
            layers(torch.ones(2, 256, requires_grad=True))

    def peak(profile):
        return profile.peak("cpu").bytes

    rows = recorded(partial(train, False), 2).suggest(device="cpu")
    (stated,) = rows[rows["change"].str.contains("cast each weight once")]["peak_bytes"]
    assert stated == pytest.approx(peak(recorded(partial(train, True), 2)), rel=0.01)
    predicted = recorded(infer, 2).what_if(no_grad=True)
    assert peak(predicted) == pytest.approx(peak(recorded(torch.no_grad()(infer), 2)), rel=0.01)
