"""Gathered results, logits, attention scores and key-value caches.

Beside each fault is a program that must raise nothing. A promised saving is measured.
"""

import functools

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import BartConfig, BartForConditionalGeneration

from benchmarks.common import gpt2
from memprof.units import format_size
from tests.support.findings import mlp, of_kind, recorded, trainer

pytestmark = pytest.mark.usefixtures("alone")


# Large results


def test_a_list_of_logits_of_which_only_the_argmax_is_read():
    model = nn.Sequential(nn.Linear(8, 2000))

    @torch.no_grad()
    def evaluate():
        logits = [model(torch.ones(50, 8)) for _ in range(6)]
        return torch.cat(logits).argmax(-1)

    (found,) = of_kind(recorded(evaluate), "gathered", "leak")
    assert found.kind == "gathered" and "float32 [50, 2000]" in found.message
    assert "argmax" in found.message and found.bytes == 2 * 6 * 50 * 2000 * 4


@pytest.mark.parametrize("read", ["last", "chosen", "all"])
def test_logits_of_every_position(read):
    model, ids = gpt2(1, 32, vocabulary=8000).eval(), torch.randint(8000, (2, 64))
    reads = {
        "last": (slice(None), -1),
        "chosen": (torch.arange(2), torch.tensor([5, 9])),
        "all": (),
    }
    work = torch.no_grad()(lambda keep=0: model(ids, logits_to_keep=keep).logits[reads[read]].sum())
    profile = recorded(work)
    found = of_kind(profile, "upcast")
    assert len(found) == (read != "all")
    if read == "last":
        assert "float32 [2, 64, 8000]" in found[0].message and "logits_to_keep" in found[0].fix
        saving = profile.peak().bytes - recorded(lambda: work(1)).peak().bytes
        assert 0.8 * found[0].bytes < saving <= found[0].bytes


@pytest.mark.parametrize("classes", [10, 8000])
def test_logits_and_their_loss(classes):
    model = nn.Sequential(mlp(64), nn.Linear(64, classes))
    x, y = torch.ones(512, 32), torch.zeros(512, dtype=torch.long)
    found = of_kind(recorded(trainer(model, lambda: cross_entropy(model(x), y))), "logits")
    assert [row.bytes for row in found] == [3 * 512 * 8000 * 4] * (classes > 10)
    assert all("float32 [512, 8000]" in row.message for row in found)


def test_a_loss_in_chunks_is_not_told_to_use_chunks():
    model, x, y = nn.Linear(32, 8000), torch.ones(2048, 32), torch.zeros(2048, dtype=torch.long)

    def loss_of(rows, wanted):
        return cross_entropy(model(rows), wanted)

    def loss():
        chunks = zip(x.chunk(4), y.chunk(4), strict=True)
        return sum(checkpoint(loss_of, *each, use_reentrant=False) for each in chunks)

    (found,) = of_kind(recorded(trainer(model, loss)), "logits")
    assert "Use more chunks" in found.fix and "would not lower" not in found.fix


def test_logits_are_named_by_the_call_at_the_peak():
    model, x, y = nn.Linear(32, 8000), torch.ones(512, 32), torch.zeros(512, dtype=torch.long)

    def train_and_evaluate():
        cross_entropy(model(x), y).backward()
        with torch.no_grad():
            cross_entropy(model(x), y)

    line = train_and_evaluate.__code__.co_firstlineno + 1
    (found,) = of_kind(recorded(train_and_evaluate), "logits")
    assert found.source.endswith(f":{line}")


def test_many_layers_before_wide_logits_are_no_intermediate():
    layers = [each for _ in range(80) for each in (nn.Linear(64, 64), nn.ReLU())]
    model = nn.Sequential(nn.Embedding(600, 64), *layers, nn.Linear(64, 600))
    ids = torch.zeros(2048, dtype=torch.long)
    profile = recorded(trainer(model, lambda: cross_entropy(model(ids), ids)))
    assert not of_kind(profile, "intermediate")


@pytest.mark.parametrize("trains", [False, True])
def test_attention_scores_and_their_bound(trains):
    project, x = nn.Linear(16, 48), torch.ones(2, 4, 256, 16)

    def attend(is_fused=False):
        q, k, v = project(x).chunk(3, -1)
        if is_fused:
            return scaled_dot_product_attention(q, k, v).sum()
        return ((q @ k.mT / 4).softmax(-1) @ v).sum()

    def profile(is_fused):
        work = functools.partial(attend, is_fused)
        return recorded(trainer(project, work) if trains else torch.no_grad()(work))

    plain, fused = profile(False), profile(True)
    (found,) = of_kind(plain, "attention")
    assert "float32 [2, 4, 256, 256]" in found.message and not of_kind(fused, "attention")
    assert 0.7 * found.bytes < plain.peak().bytes - fused.peak().bytes <= found.bytes


def test_a_classifiers_softmax_is_no_attention():
    model = nn.Sequential(nn.Linear(32, 900), nn.Softmax(-1), nn.Linear(900, 4))
    assert not of_kind(
        recorded(trainer(model, lambda: model(torch.ones(64, 32)).sum())), "attention"
    )


# Key-value caches


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_the_cache_of_generate(cache):
    model, ids = gpt2(3, 64).eval(), torch.randint(512, (4, 60))
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "cache_implementation": cache}
    options |= {"use_cache": True, "pad_token_id": 0, "return_dict_in_generate": True}
    earlier = model.generate(ids, **options)  # its cache is not the one in use
    profile = recorded(lambda: model.generate(ids, **options))
    (found,) = of_kind(profile, "kv_cache", "leak", "gathered")
    assert earlier.past_key_values is not None
    assert f"{format_size(2 * 3 * 64 * 4)} for each token" in found.message


def tiny_bart():
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{part}_{k}": v for k, v in sizes.items() for part in ("encoder", "decoder")}
    return BartForConditionalGeneration(BartConfig(vocab_size=50, d_model=32, **sizes))


@pytest.mark.parametrize("beams", [1, 2])
def test_the_cache_of_an_encoders_output_does_not_grow(beams):
    model, ids = tiny_bart().eval(), torch.randint(4, 50, (2, 200))
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "num_beams": beams}
    (found,) = of_kind(recorded(lambda: model.generate(ids, **options)), "kv_cache")
    token = 2 * 2 * 32 * 4  # a key and a value in each layer
    assert f"{format_size(token)} for each token" in found.message
    assert f"Another {format_size(token * 200 * 2 * beams)} of it does not grow" in found.message
    assert "fewer tokens" not in found.fix


def test_a_generation_after_training_has_no_part_in_it():
    model, ids = tiny_bart(), torch.randint(4, 50, (4, 100))
    step = trainer(model, lambda: model(ids.clone(), labels=ids.clone(), use_cache=False).loss)

    def train_and_generate():
        step()
        model.eval().generate(ids.clone(), max_new_tokens=4, min_new_tokens=4, num_beams=1)

    profile = recorded(train_and_generate)
    assert "The peak is in training" in of_kind(profile, "kv_cache")[0].message
    assert profile.suggest().query("accumulate > 1")["cost"].tolist() == ["time"]


def test_a_handwritten_cache_with_tokens_ahead_of_heads():
    class Attention(nn.Linear):
        past = None

        def forward(self, x):
            q, *new = super().forward(x).unflatten(-1, (4, 48)).chunk(3, -1)
            self.past = (
                [torch.cat(p, 1) for p in zip(self.past, new, strict=True)] if self.past else new
            )
            return scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, *self.past)))

    model = Attention(8, 192)

    @torch.no_grad()
    def decode():
        for length in (50, 1, 1, 1, 1):
            model(torch.ones(2, length, 8))

    (found,) = of_kind(recorded(decode), "kv_cache", "leak")
    assert "512 B for each token, or 1.00 KiB for the batch of 2" in found.message
    assert found.holder.startswith("model.past[*]")
