"""Checking each private torch API that the device needs, before the script starts."""

import torch

from memprof.recording.script.profiler import Profiler
from memprof.semantics.trace_patterns import MEMORY_EVENT
from memprof.simulation import torch_internals
from memprof.simulation.device import Device

_WIDTH = 512


class SelfTestError(Exception):
    pass


def check(device: Device) -> None:
    """The sizes are multiples of the allocator's rounding, so the levels are known."""
    profiler = Profiler()
    profiler.start()
    try:
        weight = torch.empty(_WIDTH, _WIDTH, device="cuda", requires_grad=True)
        count = int(torch.arange(4, device="cuda").sum())
    finally:
        events = [each for each in profiler.stop().events() if each.name() == MEMORY_EVENT]
    sizes = [each.nbytes() for each in events if each.device_type().name == "CUDA"]
    _require(sizes[:1] == [weight.nbytes] and sum(sizes) == weight.nbytes, "the profiler's events")
    _require(len(sizes) == len(events), "hiding the host's work")
    _require(count == 6, "values")

    with torch.autocast("cuda", torch.float16):
        product = weight @ weight
    _require(product.dtype == torch.float16, "autocast")
    product.sum().backward()
    _require(weight.grad is not None and weight.grad.is_cuda, "backward")

    level = torch.cuda.memory_allocated()
    weight.untyped_storage().resize_(0)
    _require(level - torch.cuda.memory_allocated() == weight.nbytes, "resizing a storage")
    _require(torch.ones(1, device="cuda").to("cpu", non_blocking=True).item() == 1, "pinned memory")
    if torch.distributed.is_available():
        _require(torch_internals.fake_process_group(0, 2).size() == 2, "the process group")
        torch_internals.finished_work([])
    del weight, product
    torch.clear_autocast_cache()
    device.reset()


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise SelfTestError(f"{what} failed its self-test")
