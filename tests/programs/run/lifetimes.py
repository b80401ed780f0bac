"""Prints which of its tensors are alive, with the garbage collector off."""

import gc
import weakref

import torch

model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.optim.SGD(model.parameters(), lr=0.1).zero_grad()  # its first call imports much
gc.disable()
storages = []


def work(trains=True, width=8, asks=0):
    batch = torch.ones(4, width)
    result = model(batch)
    storages.extend(weakref.ref(each.untyped_storage()) for each in (batch, result))
    if asks:
        model.register_forward_hook(lambda *_: torch.empty(asks, dtype=torch.uint8))
        model(batch)
    if trains:
        result.sum().backward()
        optimizer.step()


for options in [{}] * 7 + [{"trains": False}] * 3 + [{"width": 3}, {}, {"asks": 1 << 50}]:
    model.train(options.get("trains", True))
    try:
        work(**options)
    except RuntimeError:
        print("failed")
    print(sum(each() is not None for each in storages))
weight = weakref.ref(model.weight.untyped_storage())
model = optimizer = None
print(weight())
