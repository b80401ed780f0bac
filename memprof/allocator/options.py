"""The allocator's options, as in `expandable_segments:True,max_split_size_mb:128`."""

import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from memprof.allocator.caching import MIB, SHARED_SEGMENT, SMALLEST_BLOCK
from memprof.units import round_up

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_OPTION = re.compile(r"(\w+)\s*:\s*(\[.*?\]|[\w.+-]+)")
_WITHOUT_EFFECT = re.compile(r"pinned_|release_lock_on_|graph_capture_|backend:native$")
_INTERVALS = 16  # of sizes, one for each power of two from 1 MiB


class Options(NamedTuple):
    is_expandable: bool = False
    fraction: float = 1.0  # of the device, which the allocator may reserve
    large_segment: int = SHARED_SEGMENT
    max_split: int = sys.maxsize
    max_rounding: int | None = None  # what a block that is never split may have to spare
    divisions: tuple[int, ...] = (0,) * _INTERVALS
    collection_threshold: float = 0.0
    ignored: tuple[str, ...] = ()  # options that may affect device memory, and are not modelled

    @classmethod
    def of(cls, environment: Mapping[str, str]) -> "Options":
        """Reads the first of torch's environment variables that is set, as torch does."""
        return cls().updated(next(filter(None, map(environment.get, _VARIABLES)), ""))

    def updated(self, text: str) -> "Options":
        """Applies options that are set at run time. As in torch, those for splitting, rounding and
        garbage collection return to their defaults if `text` leaves them out."""
        options = Options(self.is_expandable, self.fraction, self.large_segment)
        ignored = []
        for name, value in _OPTION.findall(text):
            try:
                field, parse = _FIELDS[name]
                options = options._replace(**{field: parse(value)})
            except (KeyError, ValueError):
                if not _WITHOUT_EFFECT.match(f"{name}:{value}"):
                    ignored.append(name)
        if options.is_expandable and options.large_segment != SHARED_SEGMENT:
            ignored.append("large_segment_size_mb")
        return options._replace(ignored=tuple(ignored))

    def rounded(self, requested: int) -> int:
        """Returns the size of the block that a request asks for."""
        power = requested.bit_length() - 1
        divisions = self.divisions[min(max(power - 20, 0), _INTERVALS - 1)]
        is_divided = divisions > 1 and requested > SMALLEST_BLOCK * divisions
        return round_up(requested, (1 << power) // divisions if is_divided else SMALLEST_BLOCK)


def _mebibytes(text: str) -> int:
    return int(text) * MIB


def _divisions(text: str) -> tuple[int, ...]:
    """Parses one number for all sizes, or numbers by size in MiB, as in `[256:1,512:2,>:8]`."""
    if not text.startswith("["):
        return (int(text),) * _INTERVALS
    divisions, last = [0] * _INTERVALS, 0
    for at, (size, count) in enumerate(re.findall(r"(\d+|>)\s*:\s*(\d+)", text)):
        if size == ">":
            first, last = last + 1, _INTERVALS - 1
        else:
            last = min(max(int(size).bit_length() - 1, 0), _INTERVALS - 1)
            first = last if at else 0
        divisions[first : last + 1] = [int(count)] * (last + 1 - first)
    return tuple(divisions)


_FIELDS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "expandable_segments": ("is_expandable", "True".__eq__),
    "per_process_memory_fraction": ("fraction", float),
    "large_segment_size_mb": ("large_segment", _mebibytes),
    "max_split_size_mb": ("max_split", _mebibytes),
    "max_non_split_rounding_mb": ("max_rounding", _mebibytes),
    "roundup_power2_divisions": ("divisions", _divisions),
    "garbage_collection_threshold": ("collection_threshold", float),
}
