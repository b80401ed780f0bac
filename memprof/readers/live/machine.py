"""What this process can tell about the machine it ran on."""

import os
from contextlib import suppress
from pathlib import Path

import torch

from memprof.semantics.marks import ALLOCATOR_SETTINGS

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def capacities() -> dict[str, int]:
    """The memory of each device that is in use. This never starts an accelerator."""
    limits = []
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    found = {"cpu": min(limits)} if limits else {}
    for index in _cuda_devices():
        found[f"cuda:{index}"] = torch.cuda.get_device_properties(index).total_memory
    return found


def allocator_totals() -> dict[str, tuple[int, int]]:
    """Allocated and reserved bytes on each accelerator that holds any."""
    try:
        return {
            f"cuda:{index}": (torch.cuda.memory_allocated(index), reserved)
            for index in _cuda_devices()
            if (reserved := torch.cuda.memory_reserved(index))
        }
    except RuntimeError:  # a pluggable allocator keeps no statistics
        return {}


def allocator_levels(device: str) -> tuple[int, int]:
    """The bytes allocated now, and the most since the peak was last reset."""
    index = int(device.partition(":")[2])
    if not hasattr(torch._C, "_cuda_memoryStats"):  # a device that stands in for CUDA
        return torch.cuda.memory_allocated(index), torch.cuda.max_memory_allocated(index)
    # Each of those two flattens all the statistics, which takes five times as long.
    levels = torch.cuda.memory_stats_as_nested_dict(index)["allocated_bytes"]["all"]
    return levels["current"], levels["peak"]


def is_expandable() -> bool:
    settings = (os.environ.get(name, "") for name in ALLOCATOR_SETTINGS)
    return any("expandable_segments:True" in each.replace(" ", "") for each in settings)


def rank() -> int | None:
    running = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if running else None


def _cuda_devices() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
