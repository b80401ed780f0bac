"""Labels for replay buffers, hand-written averages, assigned gradients and late tensors."""

import collections
import random
import sys
import types

import pytest
import torch
from torch import nn
from torch.profiler import profile

import memprof
from tests.support import scripts

pytestmark = [pytest.mark.usefixtures("alone"), pytest.mark.slow]


def plain():
    return profile(record_shapes=True, profile_memory=True, with_stack=True)


def kept(step, start=memprof.record):
    """Returns the bytes of each category after three recorded steps."""
    step()
    with start() as recording:
        for _ in range(3):
            step()
    return memprof.categorize(recording).usage("category")["retained_bytes"]


def model_and_optimizer():
    model = nn.Sequential(nn.Linear(96, 40), nn.ReLU(), nn.Linear(40, 6))
    return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


def nbytes(tensors):
    return sum(each.nbytes for each in tensors)


@pytest.mark.parametrize("library_size", [0, 1100])
def test_a_replay_buffer_is_input_and_a_list_of_outputs_is_not(library_size, monkeypatch):
    """However many objects the libraries have: here more than the search may visit."""
    library = types.ModuleType("large_library")
    library.__file__ = f"{torch.__path__[0]}/../large_library.py"
    library.tables = [[[[]] for _ in range(900)] for _ in range(library_size)]
    monkeypatch.setitem(sys.modules, library.__name__, library)
    model, optimizer = model_and_optimizer()
    draw, outputs = random.Random(0), [torch.zeros(8, 6)]

    def transition():
        return torch.randn(96), torch.randn(6)

    items = collections.deque(transition() for _ in range(1500))

    def step():
        with torch.no_grad():
            outputs.append(model(torch.ones(8, 96)) + outputs[0])
        items.append(transition())
        x, y = map(torch.stack, zip(*draw.sample(items, 8), strict=True))
        (model(x) - y).square().mean().backward()
        optimizer.step()

    found = kept(step)
    assert found["input"] == pytest.approx(sum(map(nbytes, items)), rel=0.002)
    assert found["activation"] >= nbytes(outputs[-3:])


@pytest.mark.parametrize("start", [memprof.record, plain])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_hand_written_average_is_a_buffer(start, dtype, in_place):
    model, optimizer = model_and_optimizer()
    shadow = {name: weight.to(dtype, copy=True) for name, weight in model.state_dict().items()}

    def step():
        model(torch.ones(8, 96)).sum().backward()
        optimizer.step()
        for name, weight in model.state_dict().items():
            if in_place:
                shadow[name].mul_(0.9).add_(weight, alpha=0.1)
            else:
                shadow[name] = 0.9 * shadow[name] + 0.1 * weight

    assert kept(step, start)["buffer"] == nbytes(shadow.values())


@pytest.mark.parametrize("has_backward", [False, True])
def test_an_assigned_gradient_is_a_gradient(has_backward):
    model, optimizer = model_and_optimizer()

    def step():
        if has_backward:
            optimizer.zero_grad()
            model(torch.ones(8, 96)).sum().backward()
        for weight in model.parameters():
            weight.grad = weight.grad.clamp(-1, 1) if has_backward else torch.randn_like(weight)
        optimizer.step()

    found = kept(step, plain)
    assert found["gradient"] == found["optimizer_state"] == nbytes(model.parameters())


SCRIPT = """
import torch
model = torch.nn.Linear(16, 1000)
optimizer, outputs, batches = torch.optim.SGD(model.parameters()), [], []
for step in range(60):
    batches.append(torch.ones(8, 16))
    y = model(batches[-1])
    y.sum().backward()
    optimizer.step()
    outputs.append(y.detach())
"""


def test_tensors_from_unrecorded_steps_are_labelled_like_the_rest_of_their_list(tmp_path):
    (tmp_path / "grows.py").write_text(SCRIPT)
    done = scripts.run(tmp_path, "-o", "grows.memprof", "grows.py")
    assert done.returncode == 0, done.stderr
    rows = memprof.load(tmp_path / "grows.memprof").allocations
    rows = rows[rows["end_ns"].isna()]
    assert list(rows["category"][rows["bytes"] == 8 * 1000 * 4]) == ["activation"] * 60
    assert list(rows["category"][rows["bytes"] == 8 * 16 * 4]) == ["input"] * 60
