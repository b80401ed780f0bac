"""Replacements for `torch.cuda` and related APIs, which describe the simulated device."""

import os
from types import SimpleNamespace
from typing import Any

import torch

from memprof.simulation import torch_internals
from memprof.simulation.device import Device
from memprof.simulation.memory import Levels
from memprof.simulation.patching import always, nothing, replace

_NO_OPS = (
    "init set_device ipc_collect manual_seed manual_seed_all seed seed_all set_rng_state "
    "set_sync_debug_mode reset_accumulated_memory_stats"
)
_STATISTICS = (
    "allocation segment active inactive_split allocated_bytes reserved_bytes active_bytes "
    "inactive_split_bytes requested_bytes"
)
_POOLS = ("all", "small_pool", "large_pool")


def install(device: Device) -> None:
    torch.version.cuda = torch.version.cuda or "13.0"
    replace(
        torch.cuda,
        _device_queries(device) | _counters(device) | dict.fromkeys(_NO_OPS.split(), nothing),
    )
    replace(torch.cuda.memory, dict.fromkeys(torch_internals.SNAPSHOT_FUNCTIONS, nothing))
    replace(torch.cuda.profiler, {"start": nothing, "stop": nothing})
    replace(torch.cuda.nvtx, dict.fromkeys(("range_push", "range_pop", "mark"), nothing))
    shared = ("device_count", "empty_cache", "memory_stats", "reset_peak_memory_stats")
    replace(
        torch.accelerator,
        {name: getattr(torch.cuda, name) for name in shared}
        | {"get_memory_info": torch.cuda.mem_get_info},
    )
    replace(torch.backends.cudnn, {"is_acceptable": always(False), "version": always(90_000)})
    replace(torch.cuda.nccl, {"version": always((2, 27, 0))})
    replace(torch.nn.parallel.comm, {"scatter": lambda tensor, *_, **__: (tensor.cuda(),)})
    torch.cuda.default_generators = (torch.Generator(),)
    replace(torch, {"Generator": _generator_class()})
    _patch_storages(device)


def _device_queries(device: Device) -> dict[str, Any]:
    gpu = device.gpu
    properties = SimpleNamespace(
        name=f"Simulated {gpu.name.removeprefix('a ')}",
        total_memory=gpu.memory,
        major=gpu.capability[0],
        minor=gpu.capability[1],
        multi_processor_count=gpu.multiprocessors,
        max_threads_per_multi_processor=gpu.threads // gpu.multiprocessors,
        warp_size=32,
        is_integrated=0,
        # Unknown. Libraries use them to tune for speed.
        **dict.fromkeys(
            ("clock_rate", "memory_clock_rate", "memory_bus_width", "L2_cache_size"), 0
        ),
        uuid="simulated",
    )
    return {
        "is_available": always(True),
        "is_initialized": always(True),
        "is_current_stream_capturing": always(False),
        "device_count": always(int(os.environ.get("LOCAL_WORLD_SIZE", 1))),
        "current_device": always(0),
        "get_device_properties": always(properties),
        "get_arch_list": always([f"sm_{gpu.capability[0]}{gpu.capability[1]}"]),
        "get_allocator_backend": always("native"),
        "initial_seed": torch.initial_seed,
        "get_rng_state": lambda *_, **__: torch.zeros(16, dtype=torch.uint8, device="cpu"),
    }


def _counters(device: Device) -> dict[str, Any]:
    """torch implements `memory_allocated` and the other counters on top of these functions."""
    total = device.gpu.memory

    def statistics(*which: Any, **named: Any) -> dict[str, Any]:
        memory, index = device.memory, next(iter((*which, *named.values())), None)
        is_other = isinstance(index, int) and index > 0
        now, peak = (Levels(), Levels()) if is_other else (memory.levels, memory.peak)
        unknown = dict.fromkeys(("current", "peak", "allocated", "freed"), 0)
        found = {kind: dict.fromkeys(_POOLS, unknown) for kind in _STATISTICS.split()}
        for kind, at in (("allocated", 0), ("active", 0), ("reserved", 1), ("requested", 2)):
            found[f"{kind}_bytes"]["all"] = unknown | {"current": now[at], "peak": peak[at]}
        return found | {"num_alloc_retries": memory.retries, "num_ooms": 0}

    def free_and_total(*_: Any, **__: Any) -> tuple[int, int]:
        return max(total - device.context - device.memory.levels.reserved, 0), total

    def limit(fraction: float, *_: Any, **__: Any) -> None:
        device.memory.limit_to(min(int(total * fraction), total - device.context))
        device.notes.add("The script calls set_per_process_memory_fraction at {}.")

    return {
        "memory_stats_as_nested_dict": statistics,
        "memory_summary": lambda *_, **__: f"Simulated: {device.memory.levels}",
        "memory_snapshot": lambda *_, **__: [],
        "mem_get_info": free_and_total,
        "empty_cache": lambda: device.memory.empty_cache(),
        "reset_peak_memory_stats": lambda *_, **__: device.memory.reset_peak(),
        "set_per_process_memory_fraction": limit,
    }


def _generator_class() -> type:
    """Returns a `torch.Generator` class whose CUDA instances run on the host."""
    real: Any = torch.Generator

    class Kind(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

    class Generator(real, metaclass=Kind):  # type: ignore[misc]
        def __new__(cls, device: Any = "cpu") -> Any:
            return real("cpu")

    return Generator


def _patch_storages(device: Device) -> None:
    """torch creates and resizes storages through CUDA's allocator, without an operator."""
    storage: Any = torch.UntypedStorage
    make, resize = storage.__new__, storage.resize_

    def new(kind: type, *arguments: Any, **options: Any) -> Any:
        place = options.get("device")
        if place is None or torch.device(place).type != "cuda":
            return make(kind, *arguments, **options)
        return device.tensors.new_storage(arguments[0] if arguments else 0)

    def resized(self: Any, size: int) -> Any:
        if not self.is_cuda:
            return resize(self, size)
        device.tensors.resize_storage(self, size)
        return self

    storage.__new__, storage.resize_ = staticmethod(new), resized
