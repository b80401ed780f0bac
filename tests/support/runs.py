"""Small real runs."""

import ctypes
from pathlib import Path

import torch
from torch import nn

from benchmarks.common import plain_profiler

torch.set_num_threads(1)
FLAGS = {"record_shapes": True, "profile_memory": True, "with_stack": True}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(24, 64)
        self.layers = nn.Sequential(
            *(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()) for _ in range(3))
        )
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        return self.head(self.layers(self.stem(x)))


class Loop:
    def __init__(self, batch=48, optimizer=torch.optim.Adam, warm=True):
        torch.manual_seed(0)
        self.model = Net()
        self.optimizer = optimizer(self.model.parameters(), lr=0.01)
        self.x, self.y = torch.randn(batch, 24), torch.randint(10, (batch,))
        if warm:
            self.step()

    def loss(self):
        return nn.functional.cross_entropy(self.model(self.x), self.y)

    def step(self):
        self.optimizer.zero_grad()
        self.loss().backward()
        self.optimizer.step()

    @property
    def weight_bytes(self):
        return nbytes(self.model.parameters())


def nbytes(tensors):
    return sum(tensor.nbytes for tensor in tensors)


def profiled(work, times=1, recorder=plain_profiler):
    with recorder() as prof:
        for _ in range(times):
            work()
    return prof


def report_on_accelerator(index, address, size, allocated, reserved, kind=1):
    """Puts an accelerator's memory event through the real profiler, without an accelerator."""
    library = ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob("libc10.*"))))
    report = library["_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"]
    report.argtypes = [ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_uint16]
    report(address, size, allocated, reserved, kind | index << 8)
