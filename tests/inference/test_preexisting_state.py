"""Weights and state from before a GPU's trace or snapshot: correct, or marked as partial."""

import pickle

import pytest
import torch
from torch import nn

from benchmarks.accuracy.snapshots import as_snapshot
from tests.support import MIB, made
from tests.support.gpu import on_gpu
from tests.support.runs import nbytes
from tests.support.sources import seen_through

pytestmark = pytest.mark.xdist_group("gpu")
WIDTH, WORDS = 512, 6000


def language_model(layers=4, device="cuda"):
    """A snapshot has requested bytes, and so is written from a run on the CPU."""

    def layer():
        wide = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(3 * WIDTH, WIDTH)
        return nn.Sequential(nn.LayerNorm(WIDTH), *wide, nn.Linear(WIDTH, WIDTH))

    ends = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
    return nn.Sequential(ends[0], *(layer() for _ in range(layers)), ends[1]).to(device)


def loss_of(model):
    return model(torch.ones(3, 50, dtype=torch.long, device=model[0].weight.device)).sum()


def training(model, optimizer):
    def step():
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return step


def near(size):
    return pytest.approx(size, rel=0.05)


@pytest.mark.usefixtures("alone")
def test_a_stray_block_does_not_make_state_pass_for_weights(tmp_path):
    model = language_model(device="cpu")
    optimizer = torch.optim.AdamW(model.parameters())
    training(model, optimizer)
    stray = torch.empty(WIDTH, WIDTH)
    peak = seen_through("snapshot", torch.no_grad()(lambda: loss_of(model)), tmp_path).peak()
    assert peak.by("category")["parameter"] == near(nbytes(model.parameters()) + stray.nbytes)
    assert "parameter" in peak.partial_categories


@pytest.mark.usefixtures("alone")
def test_master_weights_and_their_state_are_twice_the_size(tmp_path):
    model = language_model(device="cpu").bfloat16()
    masters = [weight.detach().float() for weight in model.parameters()]
    optimizer = torch.optim.AdamW(masters)

    def step():
        loss_of(model).backward()
        for master, weight in zip(masters, model.parameters(), strict=True):
            master.grad, weight.grad = weight.grad.float(), None
        optimizer.step()
        optimizer.zero_grad()

    step()
    profile = seen_through("snapshot", step, tmp_path)
    first = profile.timeline().iloc[0]
    assert first["parameter"] == near(nbytes([*masters, *model.parameters()]))
    assert first["optimizer_state"] == near(2 * nbytes(masters))
    assert "by block sizes alone" in " ".join(profile.notes)


@on_gpu
def test_state_that_is_moved_in_for_each_update_is_state(tmp_path):
    model = language_model(1)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)

    def move_state(device):
        for state in optimizer.state.values():
            state["momentum_buffer"] = state["momentum_buffer"].to(device)

    def step():
        loss_of(model).backward()
        move_state("cuda")
        optimizer.step()
        move_state("cpu")
        optimizer.zero_grad()

    step()
    highest = seen_through("bare", step, tmp_path).timeline().max()
    assert highest["parameter"] == nbytes(model.parameters())
    assert highest["optimizer_state"] == near(nbytes(model.parameters()))


@on_gpu
def test_offloaded_weights_are_not_taken_to_be_there_as_well(tmp_path):
    layers = [nn.Linear(WIDTH, WIDTH) for _ in range(4)]
    other = torch.empty(MIB, device="cuda")  # room in the allocator's total

    @torch.no_grad()
    def work():
        for layer in layers:
            layer.cuda()(other[:WIDTH])
            layer.cpu()

    highest = seen_through("chrome", work, tmp_path).timeline("cuda:0").max()
    assert highest["parameter"] == nbytes(layers[0].parameters())


@on_gpu
def test_a_frozen_layer_that_runs_often_does_not_crowd_out_the_state(tmp_path):
    cell, head = nn.Linear(WIDTH, WIDTH).requires_grad_(False), nn.Linear(WIDTH, WORDS)
    model = nn.Sequential(nn.Embedding(100, WIDTH), *[cell] * 40, head).cuda()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    profile = seen_through("bare", training(model, torch.optim.Adam(trained)), tmp_path)
    assert profile.timeline().iloc[0]["optimizer_state"] == 2 * nbytes(trained)
    assert "counted once per layer" in " ".join(profile.notes)


@on_gpu
def test_blocks_that_differ_between_passes_count_once(tmp_path):
    """The allocator hands out a cached block whole if less than a MiB of it would be left."""
    layer, room = nn.Linear(2048, 2048, bias=False).cuda(), torch.empty(16 * MIB, device="cuda")

    def work():
        for spare in (0, MIB // 2):
            loss = layer(room[:2048]).sum()
            torch.cuda.empty_cache()
            torch.empty(layer.weight.nbytes + 2 * MIB, dtype=torch.uint8, device="cuda")
            before = torch.empty(2 * MIB - spare, dtype=torch.uint8, device="cuda")
            loss.backward()
            layer.zero_grad()
            del before

    work()
    profile = seen_through("sizes", work, tmp_path)
    assert profile.allocations.query("category == 'gradient'")["bytes"].nunique() == 2
    assert profile.timeline().iloc[0]["parameter"] == layer.weight.nbytes


@pytest.mark.usefixtures("alone")
def test_a_history_that_starts_in_backward_reports_gradients_as_partial(tmp_path):
    """An update that replaces its tensors frees the old ones."""
    model = language_model(device="cpu")

    def step():
        loss_of(model).backward()
        for weight in model.parameters():
            weight.data, weight.grad = weight.data - weight.grad, None

    step()
    whole = pickle.loads(as_snapshot(seen_through("record", step, tmp_path)))
    (history,) = whole["device_traces"]
    in_backward = [at for at, each in enumerate(history) if each.get("frames") == []]
    del history[: in_backward[len(in_backward) // 2]]
    peak = made.load(tmp_path, pickle.dumps(whole)).peak()
    assert peak.by("category")["gradient"] < 0.9 * nbytes(model.parameters())
    assert "gradient" in peak.partial_categories
