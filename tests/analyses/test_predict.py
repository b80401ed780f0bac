"""Predictions, against making each change for real: a quick part of benchmarks/what_if.py."""

import functools
import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import memprof
from benchmarks.what_if import CASES, error, measure
from tests.support import FILES
from tests.support.runs import Loop, profiled


@pytest.mark.parametrize(
    ("name", "size", "change"),
    [
        ("mlp", 8, {"checkpoint": ["layers.*.mlp"]}),
        ("mlp", 1, {"fused_optimizer": True}),
        ("convnet", 4, {"checkpoint": ["layers.0", "layers.2"]}),
        ("convnet", 1, {"batch_scale": 8}),
        ("gpt2", 1, {"batch_scale": 8}),
        ("llama", 2, {"checkpoint": ["model.layers.*"], "batch_scale": 4, "fused_optimizer": True}),
    ],
)
def test_the_predicted_peak_is_the_real_one(name, size, change):
    recorded = measure(CASES[name], size)
    assert abs(recorded.what_if(**change).peak().bytes / recorded.peak().bytes - 1) > 0.1
    assert abs(error(CASES[name], recorded, size, change)) < 0.02


def test_what_fits_a_budget_really_fits_and_is_tight():
    case = CASES["mlp"]
    recorded = measure(case, 16)
    budget = int(recorded.peak().bytes * 0.78)
    table = recorded.suggest(budget)
    assert table["saved_bytes"].is_monotonic_decreasing and (table["saved_bytes"] > 0).all()

    cheapest = table[table["change"].str.contains("cheapest")].iloc[0]
    scope = {"functools": functools, "torch": torch}
    changed = measure(
        case, 16, change=lambda model: exec(cheapest["code"], scope | {"model": model})
    )
    assert (
        changed.peak().bytes <= budget < measure(case, 16, cheapest["checkpoint"][1:]).peak().bytes
    )
    assert 0 < cheapest["cost_ns"] < table["cost_ns"].max()

    size = round(16 * table[table["change"].str.contains("largest batch")].iloc[0]["batch_scale"])
    assert measure(case, size).peak().bytes <= budget < measure(case, size + 1).peak().bytes


@pytest.mark.usefixtures("alone")
def test_freeing_what_is_held_saves_what_was_promised():
    loop = Loop(2000)

    def step(free):
        loop.optimizer.zero_grad()
        logits = loop.model(loop.x)
        loss = torch.nn.functional.cross_entropy(logits, loop.y)
        if free:
            del logits
        loss.backward()
        loop.optimizer.step()

    before, after = (
        memprof.categorize(profiled(functools.partial(step, f), 2, memprof.record)) for f in (0, 1)
    )
    table = before.suggest()
    assert table[table["change"].str.startswith("free")]["peak_bytes"].tolist() == [
        after.peak().bytes
    ]
    assert not table["fused_optimizer"].any()  # the peak is not in the optimizer's step


def test_a_prediction_is_marked_and_works_as_a_profile(sample, tmp_path):
    sample.what_if("layers.*").save(tmp_path / "predicted.memprof")
    predicted = memprof.load(tmp_path / "predicted.memprof")
    assert predicted.predicted and not sample.predicted
    assert (
        repr(predicted).startswith("Predicted peak")
        and "Predicted" in predicted.plot().get_ylabel()
    )
    assert memprof.diff(sample, predicted)["change"].idxmin() == "activation"
    assert (predicted.timeline() >= 0).all(axis=None) and predicted.leaks().empty
    again = predicted.allocations.query("phase == 'backward' and category == 'activation'")
    assert (
        set(again["step"]) == {0, 1, 2, 3}
        and predicted.explain(again["start_ns"].idxmin()).module == "layers.3.norm1"
    )


def test_what_cannot_be_predicted_is_refused(sample):
    with pytest.raises(memprof.MemprofError, match=r"nearest are: layers\.\*"):
        sample.what_if("layer.*")
    with pytest.raises(memprof.MemprofError, match="above 0"):
        sample.what_if(batch_scale=0)
    with pytest.raises(memprof.MemprofError, match=r"data flow.*memprof\.record"):
        memprof.load(FILES / "modules.json").what_if(batch_scale=2)
    with pytest.raises(memprof.MemprofError, match="RMSprop has no fused"):
        memprof.categorize(profiled(Loop(optimizer=torch.optim.RMSprop).step)).what_if(
            fused_optimizer=True
        )

    loop = Loop()
    inner, loop.model = loop.model, torch.compile(loop.model, backend="aot_eager")
    loop.step()
    compiled = memprof.categorize(profiled(loop.step), model=inner)
    for change in ({"checkpoint": "layers.*"}, {"checkpoint": "*"}, {"batch_scale": 2}):
        with pytest.raises(memprof.MemprofError, match=r"torch\.compile hides"):
            compiled.what_if(**change)


class Odd(torch.nn.Module):
    """Learned queries spread over the batch, noise drawn for it, and a normalised weight."""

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

    def recorded(size):
        def step():
            feed(model, data, size)
            model.zero_grad()

        return memprof.categorize(profiled(step, 2))

    scale = 256 // size
    predicted = recorded(size).what_if(batch_scale=scale).peak().bytes
    assert predicted == pytest.approx(recorded(256).peak().bytes, rel=0.05)


def test_the_suggested_code_turns_a_key_value_cache_off():
    def cached(model):
        model.config.use_cache = True

    case = CASES["llama"]
    table = measure(case, 8, change=cached).suggest()
    best = table.dropna(subset="checkpoint").iloc[0]
    scope = {"functools": functools, "torch": torch}

    def changed(model):
        cached(model)
        exec(best["code"], scope | {"model": model})

    assert best["peak_bytes"] == pytest.approx(
        measure(case, 8, change=changed).peak().bytes, rel=0.05
    )


def test_the_batch_is_found_before_attention_transposes_it():
    class Decoder(torch.nn.TransformerDecoderLayer):
        def forward(self, x):
            return super().forward(self.queries.expand(len(x), -1, -1), x).sum()

    model = Decoder(64, 4, 256, batch_first=True)
    model.queries = torch.nn.Parameter(torch.ones(1, 100, 64))

    def recorded(size):
        model.zero_grad()
        return memprof.categorize(profiled(lambda: model(torch.randn(size, 10, 64)).backward()))

    assert recorded(4).what_if(batch_scale=4).peak().bytes == pytest.approx(
        recorded(16).peak().bytes, rel=0.02
    )


class ReturnsItsMap(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 512), nn.Linear(512, 64)

    def forward(self, x):
        weights = nn.functional.gelu(self.up(x)).softmax(-1)
        return self.down(weights), weights


LAYERS = {
    "mlp": lambda: nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64)),
    "in_place": lambda: nn.Sequential(nn.Linear(64, 512), nn.SiLU(True), nn.Linear(512, 64)),
    "attention": lambda: nn.TransformerEncoderLayer(64, 4, 512, batch_first=True),
    "norm_first": lambda: nn.TransformerEncoderLayer(64, 4, 256, 0.0, norm_first=True),
    "two_results": ReturnsItsMap,
}


@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize("visited", [1, 3])
@pytest.mark.parametrize("kind", LAYERS)
def test_checkpointing_frees_what_a_branch_saved_though_backward_never_visits_it(kind, visited):
    def recorded(checkpointed):
        layers = nn.ModuleList(LAYERS[kind]() for _ in range(4))
        for layer in layers if checkpointed else ():
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)

        def step():
            states, maps = [torch.ones(10, 100, 64)], []
            for layer in layers:
                result = layer(states[-1])
                state, *others = result if isinstance(result, tuple) else [result]
                states.append(state)
                maps += others
            states[visited].sum().backward()
            layers.zero_grad()

        gc.collect()
        return memprof.categorize(profiled(step, 2, memprof.record))

    predicted = recorded(False).what_if("*").peak().bytes
    assert predicted == pytest.approx(recorded(True).peak().bytes, rel=0.02)
