"""What the command asks of the process that simulates. No torch is needed."""

import msgspec

from memprof.allocator.gpus import Gpu

UNSUPPORTED = (
    "the simulated GPU does not work here ({}). It does on Linux x86-64 with torch 2.13 or 2.14, "
    "from the CPU wheel or the default one; on a real GPU, use `memprof run`."
)


class SimulationConfig(msgspec.Struct, frozen=True):
    gpu: Gpu
    ranks: int | None  # None outside torchrun
    command: list[str]
    is_module: bool
    skip: int
    steps: int
    seconds: float | None
    time_limit: float  # in seconds, for what follows the first steps
    is_isolated: bool
