"""Records each kind of data parallelism, and writes this rank's live shards beside it."""

import gc
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.fsdp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import memprof


def local_bytes(tensors):
    return sum((t.to_local() if hasattr(t, "to_local") else t).nbytes for t in tensors)


def record(kind, warm_up):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.GELU()) for _ in range(4)))
    if kind == "fsdp2":
        mesh = init_device_mesh("cpu", (2,))
        for module in (*model, model):
            dist.fsdp.fully_shard(module, mesh=mesh)
    else:
        model = DistributedDataParallel(model, gradient_as_bucket_view=kind == "bucket_view")
    if kind == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    else:
        optimizer = torch.optim.Adam(model.parameters())
    x = torch.randn(16, 128)

    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    for _ in range(warm_up):
        step()
    with memprof.record() as recording:
        for _ in range(3):
            step()
    states = getattr(optimizer, "optim", optimizer).state.values()
    truth = {
        "parameter": local_bytes(model.parameters()),
        "gradient": local_bytes(weight.grad for weight in model.parameters()),
        "optimizer_state": local_bytes(value for state in states for value in state.values()),
    }
    stem = Path(folder, f"{kind}-{warm_up}-{rank}")
    memprof.categorize(recording).save(stem.with_suffix(".memprof"))
    stem.with_suffix(".json").write_text(json.dumps(truth))


folder, rank = sys.argv[1], int(sys.argv[2])
torch.set_num_threads(1)
dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
for kind in ("ddp", "bucket_view", "zero", *["fsdp2"] * hasattr(dist.fsdp, "fully_shard")):
    for warm_up in (0, 3):
        gc.collect()
        gc.freeze()
        record(kind, warm_up)
dist.barrier()
dist.destroy_process_group()
