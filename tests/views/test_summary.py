import torch
from torch import nn

from tests.support.findings import recorded, trainer


def test_the_summary_says_when_a_modules_size_leaves_out_its_submodules():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(32, 512)

        def forward(self, x):
            return self.inner(x).exp().sin()

    model = nn.ModuleDict({"block": Block()})
    text = repr(recorded(trainer(model, lambda: model["block"](torch.randn(2048, 32)).sum()), 2))
    assert "block itself" in text and "block.inner itself" not in text
