"""Checkpointing where backward executes only a part of the graph."""

import functools
import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import memprof
from tests.support.runs import profiled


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
def test_checkpointing_frees_what_an_unexecuted_branch_saved(kind, visited):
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
