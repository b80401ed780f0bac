"""Builds an FSDP2 model on the meta device, and moves it again after a trial pass."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
trial = torch.nn.Linear(4, 4)
with torch.no_grad():
    trial(torch.ones(4))
torch.__future__.set_swap_module_params_on_conversion(True)
trial.double()
del trial
with torch.device("meta"):
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 256))
fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
model.to_empty(device="cpu")
optimizer = torch.optim.Adam(model.parameters())
for _ in range(6):
    model(torch.randn(8, 256)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
print("finished")
