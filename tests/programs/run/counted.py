"""Trains on the CPU, beside made-up counters of a GPU that it resets in each step."""

from loop import model, step, torch

MIB, cuda = 1 << 20, torch.cuda
level = {"now": 100 * MIB, "peak": 100 * MIB}
cuda.is_initialized, cuda.device_count = lambda: True, lambda: 1
cuda.is_current_stream_capturing = lambda: False
cuda.get_device_properties = lambda _: type("Properties", (), {"total_memory": 1 << 40})
cuda.memory_allocated = cuda.memory_reserved = lambda _: level["now"]
cuda.memory_stats_as_nested_dict = lambda _: {
    "allocated_bytes": {"all": {"current": level["now"], "peak": level["peak"]}}
}


def forward(batch):
    level["peak"] = level["now"] + (5000 * MIB if index == 1777 else 0)
    return model(batch)


model[2].weight.register_hook(lambda _: level.update(peak=level["now"]))  # before the step ends
for index in range(2500):
    level["now"] += MIB * (index >= 500)
    step(1, forward)
level["now"] = 1
