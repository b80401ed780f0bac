import sys

import torch
from torch.distributed import rpc

import memprof


def product(x):
    return x @ x.T


folder, rank = sys.argv[1], int(sys.argv[2])
options = rpc.TensorPipeRpcBackendOptions(
    init_method=f"file://{folder}/meeting",
    num_worker_threads=4,
    _transports=["uv"],
    _channels=["basic"],
)
rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=options)
if rank == 0:
    x = torch.ones(32, 16)
    with torch.autograd.profiler_legacy.profile(profile_memory=True, record_shapes=True) as prof:
        rpc.rpc_sync("worker1", product, (x,))
        for _ in range(8):
            rpc.rpc_sync("worker1", torch.add, (x, x))
        kept = product(x)
    memprof.categorize(prof).save(f"{folder}/rpc.memprof")
rpc.shutdown()
