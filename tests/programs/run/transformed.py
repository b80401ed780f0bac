"""Calls its model only under the transforms of torch.func that its arguments name."""

import sys

import torch
from torch import func, nn

STEPS = 6


def making(*names):
    """Returns a step, which has no optimizer."""
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    weights = {name: each.detach() for name, each in model.named_parameters()}

    def call(weights, x):
        return func.functional_call(model, weights, x)

    def loss(weights, x):
        return call(weights, x).square().sum()

    transforms = {
        "vmap_jacrev": lambda x: func.vmap(func.jacrev(call), (None, 0))(weights, x),
        "chunks": lambda x: func.vmap(func.grad(loss), (None, 0), chunk_size=64)(weights, x),
        "grad": lambda x: func.grad(loss)(weights, x),
        "jacrev": lambda x: func.jacrev(call)(weights, x[:16]),
        "hessian": lambda x: func.hessian(loss, 1)(weights, x[:8]),
        "jvp": lambda x: func.jvp(model, (x,), (x,)),
        "functionalize": lambda x: func.functionalize(model)(x),
    }

    def step():
        for name in names:
            transforms[name](torch.randn(256, 16))

    return step


if __name__ == "__main__":
    torch.set_num_threads(1)
    step = making(*sys.argv[1:])
    for _ in range(STEPS):
        step()
