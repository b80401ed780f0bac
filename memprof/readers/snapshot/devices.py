"""Which device each part of a snapshot describes. A snapshot gives only their numbers."""

import re
from collections import Counter
from itertools import chain, islice
from typing import Any

from memprof.readers.snapshot.stacks import as_text

HOST = "cpu"
# The C++ namespaces of other backends. ROCm's devices are called cuda, as its users call them.
_NAMESPACE = re.compile(r"(?:c10|at)(?:::|_)(xpu|npu|mtia)::")
_SAMPLE = 64  # entries, and frames of each


def histories_by_device(data: dict[str, Any]) -> list[tuple[str, Any]]:
    kind, histories = _backend(data), enumerate(data.get("device_traces") or ())
    named = [*((f"{kind}:{at}", each) for at, each in histories), (HOST, data.get("host_traces"))]
    found = [(device, history) for device, history in named if history]
    # Reading empties a history, so each must be a list of its own.
    counts = Counter(id(history) for _, history in found)
    return [
        (device, each if type(each) is list and counts[id(each)] == 1 else list(each))
        for device, each in found
    ]


def segments_by_device(data: dict[str, Any]) -> list[tuple[str, Any]]:
    kind = _backend(data)
    own = [(f"{kind}:{int(each.get('device', 0))}", each) for each in data.get("segments") or ()]
    return own + [(HOST, each) for each in data.get("host_segments") or ()]


def _backend(data: dict[str, Any]) -> str:
    """Goes by the allocator's C++ frames, or else by its settings: XPU's lack CUDA's options."""
    entries = chain.from_iterable(filter(None, data.get("device_traces") or ()))
    for entry in (*islice(entries, _SAMPLE), *islice(data.get("segments") or (), _SAMPLE)):
        for frame in islice(entry.get("frames") or (), _SAMPLE):
            if found := _NAMESPACE.match(as_text(frame.get("name", ""))):
                return found[1]
    settings = data.get("allocator_settings") or {}
    return (
        "xpu" if "PYTORCH_ALLOC_CONF" in settings and "max_split_size" not in settings else "cuda"
    )
