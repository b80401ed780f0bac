"""Training steps on tensors that have others inside them.

As a script it trains for `memprof run`. With a folder, it saves what a plain profiler gives there,
which needs a process in which memprof has never recorded.
"""

import gc
import sys
from itertools import accumulate
from pathlib import Path

import torch
from torch import func, nn

STEPS = 4


def batch():
    return torch.randn(256, 16)


def functionalized(x):
    return x.clone().add_(1).sin()


def per_sample_gradients(model):
    def loss(weights, row):
        return func.functional_call(model, weights, (row,)).sum()

    gradients = func.vmap(func.grad(loss), (None, 0))(dict(model.named_parameters()), batch())
    return gradients["0.weight"]


def per_channel():
    scales, zeros = torch.ones(256, dtype=torch.float64), torch.zeros(256, dtype=torch.int64)
    return torch.quantize_per_channel(batch(), scales, zeros, 0, torch.qint8)


RESULTS = {
    "vmap": lambda model: func.vmap(model)(batch()),
    "jacrev": lambda model: func.vmap(func.jacrev(model))(batch()),
    "jacfwd": lambda model: func.vmap(func.jacfwd(model))(batch()),
    "per_sample_gradients": per_sample_gradients,
    "functionalize": lambda model: model(func.functionalize(functionalized)(batch())),
    "vectorize": lambda model: torch.autograd.functional.jacobian(
        model, batch()[:8], create_graph=True, vectorize=True
    ),
    "csr": lambda model: torch.sparse.mm(torch.eye(256).to_sparse_csr(), model(batch())),
    "bsc": lambda model: model(batch().to_sparse_bsc((4, 4)).to_dense()),
    "per_channel": lambda model: model(per_channel().dequantize()),
}


def training(name, keep=None):
    """Returns a step. If `keep` is given, each step leaks what that returns."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    optimizer, kept = torch.optim.SGD(model.parameters(), lr=0.01), []

    def step():
        if keep:
            kept.append(keep())
        RESULTS[name](model).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def true_peak(make):
    """From a profiler that records no inputs, and so refers to no tensor."""
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as prof:
        step = make()
        for _ in range(STEPS):
            step()
        del step
    events = [each for each in prof.profiler.kineto_results.events() if each.name() == "[memory]"]
    return max(accumulate(each.nbytes() for each in sorted(events, key=lambda e: e.start_ns())))


def vmap_result():
    return func.vmap(torch.sin)(batch())


def save_plain_profiles(folder):
    import memprof

    def save(name, step, **flags):
        flags = {"record_shapes": True, "profile_memory": True, "with_stack": True} | flags
        with torch.profiler.profile(**flags) as prof:
            for _ in range(STEPS):
                step()
        memprof.categorize(prof, strict=False).save(folder / f"{name}.memprof")
        prof.export_chrome_trace(str(folder / f"{name}.json"))

    for name in ("vmap", "jacrev", "csr", "per_channel"):
        save(name, training(name))
    save("leak", training("vmap", vmap_result))
    save("no_stacks", training("vmap"), with_stack=False)
    save("only_memory", training("vmap", vmap_result), with_stack=False, record_shapes=False)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:]:
        save_plain_profiles(Path(sys.argv[1]))
    else:
        train = training("jacrev")
        for _ in range(STEPS):
            train()
