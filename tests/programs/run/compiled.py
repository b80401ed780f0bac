"""Compiles in several ways, and prints what Dynamo made of each."""

import sys

from loop import model, optimizer, step, torch
from torch._dynamo.utils import counters

backend = sys.argv[2]
if sys.argv[1] == "module":
    forward = torch.compile(model, backend=backend, fullgraph=True)
    print([step(forward=forward) for _ in range(7)])
    with torch.no_grad():
        print(forward(torch.ones(4096, 256)).sum().item())
elif sys.argv[1] == "functions":
    model[1].register_forward_hook(lambda module, given, result: result * 2)
    forward = torch.compile(lambda x: model(x), backend=backend, fullgraph=True)
    print([step(forward=forward) for _ in range(7)])
    optimizer.step = torch.compile(optimizer.step, backend=backend)
    print([step() for _ in range(2)])
elif sys.argv[1] == "transforms":
    per_row = torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))
    jacobian = torch.func.jacrev(model)
    for each in (per_row, jacobian):
        print(torch.compile(each, backend=backend, fullgraph=True)(torch.ones(2, 256)).sum().item())
    print([step() for _ in range(7)])
else:
    whole = torch.compile(step, backend=backend)
    print([whole() for _ in range(7)])
print(dict(counters["stats"]), sum(counters["graph_break"].values()))
