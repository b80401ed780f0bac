"""Compares the estimated lifetimes of variables with a real run under `torch.no_grad()`."""

from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import nn

from tests.support.findings import reads_graphs, recorded


class Output(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor


def rebinds(layer, x):
    for _ in range(4):
        result = layer(x)
        x = result
    return x


def keeps_a_residual(layer, x):
    x = layer(x)
    residual = x
    x = layer(x)
    x = layer(x)
    return layer(x) + residual.mean()


def collects(layer, x):
    states = []
    for _ in range(4):
        x = layer(x)
        states.append(x)
    return x


def collects_if_asked(layer, x, asked=True):
    states = ()
    for _ in range(4):
        x = layer(x)
        if asked:
            states = states + (x,)  # noqa: RUF005
    return x


def reads_one_that_it_collected(layer, x, asked=True):
    states = []
    for _ in range(5):
        x = layer(x)
        if asked:
            states.append(x)
    return x + states[1]


def scans(layer, x):
    decay = torch.exp(x[None, :, :] * layer(x)[None, :, :])
    state = torch.zeros(256)
    for index in range(3):
        state = decay[0, index] * state + x[index]
        state = torch.tanh(state)
    return layer(x + x[0] * state)


def deletes(layer, x):
    early = layer(x)
    later = layer(early)
    del early
    return layer(layer(later))


def both(layer, x):
    one = layer(x)
    other = layer(one)
    return Output(first=one, second=other)


def takes_one_field(layer, x):
    output = both(layer, x)
    x = output.second
    del output
    return layer(layer(x))


def keeps_the_whole(layer, x):
    output = both(layer, x)
    return layer(layer(output.second))


class Model(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.layer, self.body = nn.Sequential(nn.Linear(256, 256), nn.Tanh()), body

    def forward(self, x):
        return self.body(self.layer, x)


@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize(
    "body",
    [
        rebinds,
        keeps_a_residual,
        collects,
        partial(collects_if_asked, asked=False),
        reads_one_that_it_collected,
        scans,
        deletes,
        takes_one_field,
        keeps_the_whole,
    ],
)
def test_without_a_graph_a_tensor_lives_as_long_as_its_variable(body):
    model, x = Model(body), torch.ones(1024, 256)
    predicted = recorded(lambda: model(x), 2).what_if(no_grad=True)
    with torch.no_grad():
        assert predicted.peak().bytes == pytest.approx(
            recorded(lambda: model(x), 2).peak().bytes, 0.01
        )


@pytest.mark.usefixtures("alone")
def test_outputs_that_a_hook_may_keep_stay_alive_and_get_a_note():
    model, x, seen = Model(rebinds), torch.ones(1024, 256), []
    model.layer.register_forward_hook(lambda _, __, result: seen.append(result))

    def run():
        model(x)
        seen.clear()

    predicted = recorded(run, 2).what_if(no_grad=True)
    assert any("hooks return up to 3.00 MiB" in note for note in predicted.notes)
    with torch.no_grad():
        assert predicted.peak().bytes == pytest.approx(recorded(run, 2).peak().bytes, 0.01)


@pytest.mark.parametrize(("body", "is_named"), [(collects_if_asked, True), (rebinds, False)])
def test_a_note_gives_the_size_that_a_list_may_collect(body, is_named):
    model, x = Model(body), torch.ones(1024, 256)
    notes = recorded(lambda: model(x)).what_if(no_grad=True).notes
    assert any("collect up to 3.00 MiB" in note for note in notes) == is_named


@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize("length", [16, 96])  # the first equals the size of a head
def test_attention_with_dropout_drops_its_intermediates(length):
    layer, x = nn.Linear(64, 3 * 64), torch.ones(8, length, 64)

    def run():
        parts = layer(x).view(8, length, 3, 4, 16).permute(2, 0, 3, 1, 4)
        nn.functional.scaled_dot_product_attention(*parts, dropout_p=0.1).argmax(-1)

    predicted = recorded(run).what_if(no_grad=True)
    with torch.no_grad():
        assert predicted.peak().bytes == pytest.approx(recorded(run).peak().bytes, 0.02)


@reads_graphs
@pytest.mark.usefixtures("alone")
def test_the_graph_of_the_step_before_the_recording_goes_too():
    model, x, last = Model(rebinds), torch.ones(1024, 256), {}

    def profile():
        last["output"] = model(x)
        return recorded(lambda: last.update(output=model(x)), 2)

    predicted = profile().what_if(no_grad=True)
    with torch.no_grad():
        assert predicted.peak().bytes == pytest.approx(profile().peak().bytes, 0.01)
