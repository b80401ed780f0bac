"""What the command asks of the process that simulates, and how that answers. No torch is needed."""

from pathlib import Path

import msgspec

from memprof.allocator.gpus import Gpu

UNSUPPORTED = (
    "the simulated GPU does not work here ({}). It does on Linux x86-64 with torch 2.13 or 2.14, "
    "from the CPU wheel or the default one; on a real GPU, use `memprof run`."
)


class Order(msgspec.Struct, frozen=True):
    gpu: Gpu
    ranks: int | None  # None outside torchrun
    command: list[str]
    is_module: bool
    skip: int
    steps: int
    seconds: float | None


class Post:
    """A folder through which the two processes speak, which outlives a crash of the second."""

    def __init__(self, folder: str) -> None:
        self.order, self.result = Path(folder, "order.json"), Path(folder, "result.memprof")
        self.problem = Path(folder, "problem.txt")  # why there is no result
        self.passed = Path(folder, "passed")  # the self-test
