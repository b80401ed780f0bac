"""Weights that move, and passes that fail, on the simulated device and through each source."""

from contextlib import suppress
from unittest.mock import patch

import pytest
import torch
from torch import nn

import memprof
from tests.support import GIB
from tests.support.gpu import on_gpu
from tests.support.runs import nbytes
from tests.support.sources import seen_through

pytestmark = pytest.mark.xdist_group("gpu")


def net(layer=nn.Linear):
    return nn.Sequential(layer(256, 512), nn.ReLU(), layer(512, 384), nn.ReLU(), layer(384, 128))


class Offloaded(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight.to(x.device), self.bias.to(x.device))


def made_as_weights(profile):
    rows = profile.allocations.dropna(subset="start_ns")
    return rows.query("category == 'parameter' and device == 'cuda:0'")["bytes"].sum()


@pytest.mark.parametrize("source", ["record", "profiler", "chrome", "bare", "snapshot"])
@pytest.mark.parametrize("layer", [nn.Linear, Offloaded])
@on_gpu
def test_weights_that_come_and_go_are_parameters(tmp_path, source, layer):
    model, x = net(layer), torch.ones(48, 256)

    @torch.no_grad()
    def work():
        for _ in range(2):
            (model if layer is Offloaded else model.cuda())(x.cuda())
            model.cpu()

    profile = seen_through(source, work, tmp_path)
    # In a snapshot, a copy that a layer's own code makes looks like any other result.
    expected = 0 if (source, layer) == ("snapshot", Offloaded) else 2 * nbytes(model.parameters())
    assert made_as_weights(profile) == expected


@on_gpu
def test_what_weights_were_moved_from_is_not_an_input(tmp_path):
    model, x = net(), torch.ones(48, 256)
    profile = seen_through("profiler", lambda: model.cuda()(x.cuda()).sum().backward(), tmp_path)
    first = profile.timeline("cpu").iloc[0]
    assert [first["parameter"], first["input"]] == [nbytes(model.parameters()), x.nbytes]


@on_gpu
def test_autocasts_copies_are_not_parameters(tmp_path):
    model, x = net().cuda(), torch.ones(48, 256, device="cuda")
    work = torch.autocast("cuda")(lambda: model(x).sum() + model[0].weight.half().sum())
    assert [made_as_weights(seen_through(each, work, tmp_path)) for each in ("record", "bare")] == [
        0,
        0,
    ]


@pytest.mark.parametrize("clears", [True, False])
@on_gpu
def test_a_trace_without_shapes_goes_by_its_gradients_sizes(tmp_path, clears):
    model, x = net().cuda(), torch.ones(48, 256, device="cuda")
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=clears)

    step()
    profile, size = seen_through("sizes", step, tmp_path), nbytes(model.parameters())
    first = profile.timeline().iloc[0]
    assert [first[name] / size for name in ("parameter", "gradient", "optimizer_state")] == [
        1,
        not clears,
        2,
    ]
    assert profile.peak().bytes == torch.cuda.max_memory_allocated()


def fail(*_):
    from memprof.simulation import torch_internals

    torch_internals.report_failure(
        500 * GIB, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    )
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("source", ["record", "chrome", "snapshot"])
@pytest.mark.parametrize("place", ["loss", "backward", "update"])
@on_gpu
def test_what_was_made_just_before_a_failure(tmp_path, source, place):
    model, x = net().cuda(), torch.ones(40, 256, device="cuda")
    optimizer, size = torch.optim.Adam(model.parameters()), nbytes(model.parameters())

    def step():
        hidden = model[:2](x)
        if place == "backward":
            hidden.register_hook(fail)
        result = model[2:](hidden).exp()
        last = result * 2
        if place == "loss":
            fail()
        last.sum().backward()
        with patch("torch._foreach_div_", fail):
            optimizer.step()

    def work():
        with suppress(torch.OutOfMemoryError):
            step()

    alive = seen_through(source, work, tmp_path).oom().alive
    assert "unknown" not in alive
    if place == "backward":
        assert alive["gradient"] == pytest.approx(nbytes(model[2:].parameters()), abs=512)
    if place == "update":
        assert [alive["gradient"], alive["optimizer_state"]] == [size, 2 * size]


@on_gpu
def test_a_profiler_without_shapes_or_stacks_counts_weights_by_their_gradients():
    model, x = net().cuda(), torch.ones(48, 256).cuda()
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    with torch.profiler.profile(profile_memory=True) as profiler:
        step()
    sizes, weights = (
        memprof.categorize(profiler, strict=False).peak().by(),
        nbytes(model.parameters()),
    )
    assert (sizes["parameter"], sizes["optimizer_state"]) == (weights, 2 * weights)
