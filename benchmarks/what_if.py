"""Predicted peaks, against making each change for real.

python -m benchmarks.what_if [model ...]
"""

import gc
import sys
import tempfile
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint as run_checkpointed

import memprof
from benchmarks import common


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    batch: Callable[[int], tuple]
    loss: Callable[..., torch.Tensor]
    layers: str  # a pattern for the repeated layers, with * for their number
    blocks: str  # and one for a part of each


class _Residual(nn.Module):
    def __init__(self, norm, mlp):
        super().__init__()
        self.norm, self.mlp = norm, mlp

    def forward(self, x):
        return x + self.mlp(self.norm(x))


def _stack(stem, layers, head):
    model = nn.Sequential()
    model.stem, model.layers, model.head = stem, nn.Sequential(*layers), head
    return model


def _mlp():
    def layer():
        inner = nn.Sequential(nn.Linear(96, 384), nn.GELU(), nn.Dropout(), nn.Linear(384, 96))
        return _Residual(nn.LayerNorm(96), inner)

    return _stack(nn.Linear(40, 96), [layer() for _ in range(4)], nn.Linear(96, 10))


def _convnet():
    def unit():
        return nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(inplace=True)

    layers = [_Residual(nn.BatchNorm2d(32), nn.Sequential(*unit(), *unit())) for _ in range(4)]
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    return _stack(nn.Conv2d(3, 32, 3, padding=1), layers, head)


def _hugging_face(kind, **config):
    import transformers as hf

    sizes = {"hidden_size": 96, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = hf.AutoConfig.for_model(
        kind, **sizes, intermediate_size=256, vocab_size=512, use_cache=False, **config
    )
    auto = hf.AutoModelForMaskedLM if kind == "bert" else hf.AutoModelForCausalLM
    return auto.from_config(config).train()


def _classified(model, x, y):
    return cross_entropy(model(x).reshape(-1, 10), y.flatten())


def _predicted_text(model, tokens):
    return model(tokens, labels=tokens).loss


def _autocast_text(model, tokens):
    with torch.autocast("cpu", torch.bfloat16):
        return _predicted_text(model, tokens)


def _tokens(size):
    return (torch.randint(512, (size, 64)),)


_llama = partial(_hugging_face, "llama", num_key_value_heads=2)
CASES = {
    "mlp": Case(
        _mlp,
        lambda n: (torch.randn(n, 50, 40), torch.randint(10, (n, 50))),
        _classified,
        "layers.*",
        "layers.*.mlp",
    ),
    "convnet": Case(
        _convnet,
        lambda n: (torch.randn(n, 3, 32, 32), torch.randint(10, (n,))),
        _classified,
        "layers.*",
        "layers.*.mlp",
    ),
    "gpt2": Case(
        partial(common.gpt2, 4, 96), _tokens, _predicted_text, "transformer.h.*", "*.h.*.mlp"
    ),
    "llama": Case(_llama, _tokens, _predicted_text, "model.layers.*", "model.layers.*.mlp"),
    "llama_autocast": Case(_llama, _tokens, _autocast_text, "model.layers.*", "*.self_attn"),
    "bert": Case(
        partial(_hugging_face, "bert"), _tokens, _predicted_text, "*.layer.*", "*.intermediate"
    ),
}


def measure(case, size, checkpoint=(), fused_optimizer=False, change=None):
    """The profile of two real steps. `change` may alter the model first."""
    gc.collect()
    gc.freeze()  # hides other tensors of this process from the recording
    try:
        torch.manual_seed(0)
        model, wrapped = case.build(), []
        for name, module in model.named_modules():
            is_inner = any(name.startswith(f"{outer}.") for outer in wrapped)
            if not is_inner and any(fnmatchcase(name, pattern) for pattern in checkpoint):
                module.forward = partial(run_checkpointed, module.forward, use_reentrant=False)
                wrapped.append(name)
        if change:
            change(model)
        kind = {"fused": True} if fused_optimizer else {"foreach": True}
        optimizer, batch = torch.optim.AdamW(model.parameters(), **kind), case.batch(size)

        def step():
            case.loss(model, *batch).backward()
            optimizer.step()
            optimizer.zero_grad()

        step()
        with memprof.record() as recording:
            step()
            step()
    finally:
        gc.unfreeze()
    return memprof.categorize(recording)


def trials(case):
    """The recorded batch, and the arguments of `what_if`."""
    some = [case.layers.removesuffix("*") + number for number in "02"]
    for patterns in ([case.layers], some, [case.blocks]):
        yield 8, {"checkpoint": patterns}
    for size, scale in ((2, 2), (2, 8), (2, 32), (1, 2), (1, 8), (1, 32)):
        yield size, {"batch_scale": scale}
    yield 1, {"fused_optimizer": True}
    yield 2, {"checkpoint": [case.layers], "batch_scale": 8, "fused_optimizer": True}
    yield 1, {"checkpoint": [case.blocks], "batch_scale": 2, "fused_optimizer": True}


def error(case, recorded, size, change):
    real = {name: value for name, value in change.items() if name != "batch_scale"}
    true = measure(case, size * change.get("batch_scale", 1), **real).peak().bytes
    return recorded.what_if(**change).peak().bytes / true - 1


def main():
    torch.set_num_threads(1)
    print("| model | recorded batch | change | error |\n|---|---|---|---|")
    worst = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or CASES:
            for size in (1, 2, 8):
                measure(CASES[name], size).save(Path(folder, f"{size}.memprof"))
            for size, change in trials(CASES[name]):
                recorded = memprof.load(Path(folder, f"{size}.memprof"))
                off = error(CASES[name], recorded, size, change)
                worst[name] = max(worst.get(name, 0), abs(off))
                print(f"| {name} | {size} | {change} | {off:+.1%} |", flush=True)
    print("\nWorst:", ", ".join(f"{name} {off:.1%}" for name, off in worst.items()))


if __name__ == "__main__":
    main()
