"""Device names from the numbers of `c10::DeviceType`."""

# ROCm reports 6, but its users address those devices as "cuda".
_TYPES = {
    1: "cuda",
    6: "cuda",
    9: "xla",
    10: "vulkan",
    11: "metal",
    12: "xpu",
    13: "mps",
    15: "hpu",
    19: "mtia",
    20: "privateuseone",
}


def device_name(kind: int, index: int) -> str:
    return "cpu" if kind == 0 else f"{_TYPES.get(kind, f'device{kind}')}:{max(index, 0)}"
