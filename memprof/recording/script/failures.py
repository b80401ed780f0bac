"""Parses an out-of-memory exception, for a failed allocation that no profiler recorded."""

import os
import re
import sys
import traceback
from fractions import Fraction
from types import FrameType
from typing import NamedTuple

import torch

from memprof.readers.frames import CallSite
from memprof.trace import NONE

_ON_CPU = re.compile(r"DefaultCPUAllocator: .*?tried to allocate (\d+) bytes")
_SIZE = r"([\d.]+) (bytes|[KMGTP]iB)"
_REQUEST, _FREE = re.compile(rf"Tried to allocate {_SIZE}"), re.compile(rf"{_SIZE} is free")
_DEVICE = re.compile(r"GPU (\d+)")
_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB")


class OomError(NamedTuple):
    device: str
    requested: int
    free: int
    stack: list[CallSite]  # outermost first
    identity: tuple[int, str]  # of the exception, which must not be kept alive
    is_rounded: bool = False


def find_oom(error: BaseException | None) -> OomError | None:
    """Returns the out-of-memory error in the chain of `error`, which a script may have wrapped."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        text = error.args[0] if error.args and type(error.args[0]) is str else ""
        if on_cpu := isinstance(error, RuntimeError) and _ON_CPU.search(text):
            return OomError("cpu", int(on_cpu[1]), NONE, _stack(error), (id(error), text))
        if isinstance(error, torch.OutOfMemoryError):
            kind = "xpu" if text.startswith("XPU") else "cuda"
            device = f"{kind}:{index[1] if (index := _DEVICE.search(text)) else 0}"
            if not torch.accelerator.is_available() and not text.startswith(("CUDA", "HIP", "XPU")):
                device = "cpu"  # a library raised it itself
            requested, free = _bytes(_REQUEST.search(text)), _bytes(_FREE.search(text))
            is_rounded = f"allocate {requested} bytes" not in text
            return OomError(device, requested, free, _stack(error), (id(error), text), is_rounded)
        error = error.__cause__ or error.__context__
    return None


def _bytes(match: re.Match[str] | None) -> int:
    return int(Fraction(match[1]) * 1024 ** _UNITS.index(match[2])) if match else NONE


def _stack(error: BaseException) -> list[CallSite]:
    below = list(traceback.walk_tb(error.__traceback__))
    caller: FrameType | None = below[0][0].f_back if below else sys._getframe(1)
    above = list(traceback.walk_stack(caller))[::-1] if caller else []
    return [(shortened(f.f_code.co_filename), line, f.f_code.co_name) for f, line in above + below]


def shortened(file: str) -> str:
    """Returns the file name as the profiler reports it, without its folder on `sys.path`."""
    folders = (os.path.join(os.path.abspath(folder), "") for folder in sys.path)
    return min((file, *map(file.removeprefix, folders)), key=len)
