"""Compares `batch_scale` with a recording of the other batch size."""

import re

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import memprof
from memprof.units import parse_size
from tests.support.findings import recorded, trainer
from tests.support.runs import profiled

pytestmark = pytest.mark.usefixtures("alone")


class Odd(torch.nn.Module):
    """Has learned queries expanded over the batch, per-sample noise, and a normalised weight."""

    def __init__(self):
        super().__init__()
        self.queries = torch.nn.Parameter(torch.ones(1, 30, 64))
        self.weight = torch.nn.Parameter(torch.ones(2000, 64))
        self.attend, self.generate = torch.nn.Linear(64, 64), torch.nn.Linear(64, 900)

    def forward(self, x):
        classes = torch.nn.functional.linear(x, torch.nn.functional.normalize(self.weight))
        asked = self.attend(self.queries.expand(len(x), -1, -1)).tanh()
        made = self.generate(torch.randn(len(x), 64)).tanh()
        return classes.tanh().sum() + asked.sum() + made.sum()


def whole(model, data, size):
    model(data[:size].clone()).backward()


def in_chunks(model, data, size):
    for part in torch.randn(size * 4, 50, 64).chunk(4):
        model(part.mean(1)).backward()


def shuffled(model, data, size):
    model(data[torch.randperm(len(data))][:size]).backward()


def after_validation(model, data, size):
    with torch.no_grad():
        model(data[:150])
    model((data[:size] - data.mean(0)) / data.std(0)).backward()


@pytest.mark.parametrize("size", [2, 64])
@pytest.mark.parametrize("feed", [whole, in_chunks, shuffled, after_validation])
def test_only_what_belongs_to_the_batch_scales(feed, size):
    model, data = Odd(), torch.randn(5000, 64)

    def recording(size):
        def step():
            feed(model, data, size)
            model.zero_grad()

        return memprof.categorize(profiled(step, 2))

    scale = 256 // size
    predicted = recording(size).what_if(batch_scale=scale).peak().bytes
    assert predicted == pytest.approx(recording(256).peak().bytes, rel=0.05)


def test_the_batch_is_found_before_attention_transposes_it():
    class Decoder(torch.nn.TransformerDecoderLayer):
        def forward(self, x):
            return super().forward(self.queries.expand(len(x), -1, -1), x).sum()

    model = Decoder(64, 4, 256, batch_first=True)
    model.queries = torch.nn.Parameter(torch.ones(1, 100, 64))

    def recording(size):
        model.zero_grad()
        return memprof.categorize(profiled(lambda: model(torch.randn(size, 10, 64)).backward()))

    assert recording(4).what_if(batch_scale=4).peak().bytes == pytest.approx(
        recording(16).peak().bytes, rel=0.02
    )


def error(build, size, new_size):
    """`build` makes a training step for a batch size."""
    predicted = recorded(build(size), 2).what_if(batch_scale=new_size / size).peak().bytes
    return predicted / recorded(build(new_size), 2).peak().bytes - 1


def repeats_a_weight(size):
    model, x = nn.Linear(48, 48), torch.randn(size, 30, 48)
    model.table = nn.Parameter(torch.randn(1, 500, 48))
    return trainer(model, lambda: (model(x) @ model.table.repeat(size, 1, 1).mT).sum())


def compares_all_pairs(size):
    model, x = nn.Linear(16, 8), torch.randn(size * 20, 16)
    return trainer(
        model,
        lambda: (model(x) @ model(x).T).masked_fill(torch.eye(len(x)) > 0, 0).logsumexp(1).sum(),
    )


def is_sequence_first(size):
    model, x = nn.TransformerEncoderLayer(32, 4, 64), torch.randn(40, size, 32)
    return trainer(model, lambda: model(x).square().sum())


def recurs(size):
    model, x = nn.GRU(16, 32), torch.randn(12, size * 8, 16)
    return trainer(model, lambda: model(x)[0].square().sum())


def has_cells_as_wide_as_the_batch(size):
    model, x = nn.LSTMCell(16, 64), torch.randn(size * 16, 6, 16)

    def loss():
        state = x.new_zeros(len(x), 64), x.new_zeros(len(x), 64)
        for each in x.unbind(1):
            state = model(each, state)
        return state[0].sum()

    return trainer(model, loss)


def has_weights_as_large_as_its_input(size):
    model = nn.Sequential(nn.Linear(64, 192), nn.GELU(), nn.Linear(192, 64))
    x = torch.randn(size, 48, 64)

    def loss():
        with torch.autocast("cpu", torch.bfloat16):
            return model(x).float().square().sum()

    return trainer(model, loss)


def correlates_features(size):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), torch.randn(size * 64, 32)

    def loss():
        z = model(x.clone())
        z = (z - z.mean(0)) / z.std(0)
        return (z.T @ z / len(z) - torch.eye(32)).pow(2).sum()

    return trainer(model, loss)


def expands_positions(size):
    model, x = nn.Linear(16, 16), torch.randn(size, 10, 16)

    def loss():
        queries = model(x).transpose(0, 1)
        positions = torch.ones(300, 1, 16).expand(-1, size, -1)
        keys = model(nn.functional.dropout(positions))
        return torch.einsum("ibd,jbd->bij", queries, keys).sum()

    return trainer(model, loss)


@pytest.mark.parametrize(
    "build",
    [
        repeats_a_weight,
        compares_all_pairs,
        is_sequence_first,
        recurs,
        has_cells_as_wide_as_the_batch,
        has_weights_as_large_as_its_input,
        correlates_features,
        expands_positions,
    ],
)
def test_the_batch_is_an_axis_and_not_a_size(build):
    assert abs(error(build, 4, 12)) < 0.02


def test_the_batch_is_that_of_the_pass_that_trains():
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 4))

    def loss():
        states = torch.randn(12, 16, 8)
        with torch.no_grad():  # acting, whose results the training pass reads
            actions = torch.cat([model(each).argmax(1, keepdim=True) for each in states])
        return model(states.flatten(0, 1)).gather(1, actions).mean()

    notes = recorded(trainer(model, loss)).what_if(batch_scale=2).notes
    assert "Batch size 192 is dimension 0 of [192, 8]." in notes


def test_the_batch_is_not_the_short_one_that_ends_an_epoch():
    model, sizes = nn.Linear(8, 64), iter([5, 32, 32])
    step = trainer(model, lambda: model(torch.randn(next(sizes), 8)).square().mean())
    assert "Batch size 32 is dimension 0 of [32, 8]." in recorded(step, 3).what_if(None, 2).notes


def test_each_accumulated_pass_runs_the_frozen_encoder_again():
    encoder = nn.Sequential(nn.Linear(64, 2048), nn.GELU(), nn.Linear(2048, 512))
    encoder.requires_grad_(False)
    head = nn.Linear(512, 512)

    def step(size, passes):
        for _ in range(passes):
            head(encoder(torch.ones(size, 64))).sum().backward()
        head.zero_grad()

    predicted = recorded(lambda: step(512, 1), 2).what_if(batch_scale=0.5, accumulate=2)
    real = recorded(lambda: step(256, 2), 2)
    assert predicted.peak().bytes == pytest.approx(real.peak().bytes, rel=0.02)


def test_a_loaders_batch_is_not_an_images_channels():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 14 * 14, 10))
    batches = iter(DataLoader(TensorDataset(torch.randn(64, 3, 16, 16)), 16))
    predicted = recorded(trainer(model, lambda: model(next(batches)[0]).sum()), 3).what_if(None, 2)
    assert "Batch size 16 is dimension 0 of [16, 3, 16, 16]." in predicted.notes
    shapes = set(predicted.allocations["shape"].dropna())
    assert {(32, 3, 16, 16), (32, 8, 14, 14), (8, 3, 3, 3), (64, 3, 16, 16)} <= shapes
    assert not {(16, 8, 14, 14), (16, 3, 3, 3)} & shapes


def test_what_cannot_be_followed_is_named_with_its_bytes():
    model, x = Odd(), torch.randn(64, 64)
    notes = recorded(trainer(model, lambda: model(x))).what_if(None, 2).notes
    (note,) = [each for each in notes if "could not be followed" in each]
    assert parse_size(re.search(r"[\d.]+ MiB", note)[0]) > 128 * (30 * 64 + 900) * 4


def in_a_list(model, batches):
    return torch.cat([model(batch) for batch in batches]).softmax(-1)


def by_concatenating(model, batches):
    results = None
    for batch in batches:
        new = model(batch)
        results = new if results is None else torch.cat([results, new])


def dropping_each(model, batches):
    for batch in batches:
        result = model(batch)
        result.softmax(-1)


def several_times_on_one_batch(model, batches):
    batch = next(batches)
    return [model(batch) for _ in range(6)]


def feeding_results_back(model, batches):
    results = [model(next(batches))]
    for _ in range(6):
        results.append(model(results[-1][:, :32]))


EVALUATIONS = [in_a_list, by_concatenating, dropping_each]
EVALUATIONS += [several_times_on_one_batch, feeding_results_back]


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("evaluate", EVALUATIONS)
def test_results_of_separate_batches_do_not_shrink_with_the_batch(evaluate, trains):
    model = nn.Sequential(nn.Linear(32, 8), nn.BatchNorm1d(8), nn.Linear(8, 4000))
    data = torch.randn(512, 32)

    def recording(size):
        step = trainer(model, lambda: model.train()(data[:size].clone()).sum())

        def run():
            for _ in range(trains):
                step()
            with torch.no_grad():
                evaluate(model.eval(), (batch.clone() for batch in data.split(size)))
            for _ in range(trains):
                step()

        return recorded(run)

    predicted = recording(64).what_if(batch_scale=0.25)
    assert predicted.peak().bytes == pytest.approx(recording(16).peak().bytes, rel=0.03)
    assert any("is scaled too" in note for note in predicted.notes) == trains
    is_collected = evaluate in (in_a_list, by_concatenating)
    assert any("from separate batches" in note for note in predicted.notes) == is_collected


def test_a_run_without_an_optimizer_gets_no_code_for_one():
    model, kept = nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 256), nn.Tanh()), []
    model[0].register_full_backward_hook(lambda *arguments: kept.append(arguments[2][0]))
    profile = recorded(lambda: model(torch.randn(4096, 32, requires_grad=True)).sum().backward(), 4)
    suggestions = profile.suggest()
    assert "train_step" in repr(suggestions) and "optimizer.step" not in repr(suggestions)
    assert "LoRA" not in " ".join(suggestions.attrs["notes"])
