"""The keys beside the event list. They are searched for, since the text may be invalid JSON."""

import re
from typing import NamedTuple

_BASE_TIME = re.compile(rb'"baseTimeNanoseconds"\s*:\s*"?(\d{1,19})\b')
_RANK = re.compile(rb'"distributedInfo"\s*:\s*\{.*?"rank"\s*:\s*(\d{1,9})', re.DOTALL)
_DEVICE = re.compile(rb'\{[^{}]*"totalGlobalMem"\s*:\s*(\d{1,18})[^{}]*\}')
_DEVICE_ID = re.compile(rb'"id"\s*:\s*(\d{1,9})')


class Header(NamedTuple):
    base_time: int
    rank: int | None
    capacity: dict[str, int]


def read_header(text: bytes) -> Header:
    base, rank = _BASE_TIME.search(text), _RANK.search(text)
    capacity = {
        f"cuda:{int(index[1])}": int(device[1])
        for device in _DEVICE.finditer(text)
        if (index := _DEVICE_ID.search(device[0]))
    }
    return Header(int(base[1]) if base else 0, int(rank[1]) if rank else None, capacity)
