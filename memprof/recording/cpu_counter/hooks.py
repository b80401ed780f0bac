"""Loads the library that is built from `hooks.c`, and hooks it into PyTorch's CPU allocator."""

import ctypes
import platform
import sys
from ctypes import c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path

from memprof.errors import MemprofError
from memprof.recording.cpu_counter import elf

# The library whose calls are redirected, the function of libc10 that it calls, and the hook.
_HOOKS = (
    ("libc10.so", "_ZN3c1025ProfiledCPUMemoryReporter3NewEPvm", "memprof_report_new"),
    ("libc10.so", "_ZN3c108free_cpuEPv", "memprof_free_cpu"),
    (
        "libtorch_cpu.so",
        "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE",
        "memprof_report_usage",
    ),
)


class CounterUnavailableError(MemprofError):
    """CPU memory cannot be counted on this platform, or with this build of torch."""


class Counts(ctypes.Structure):
    """`struct counter` of hooks.c."""

    _fields_ = (
        ("allocated", c_int64),
        ("peak", c_int64),
        ("total", c_int64),
        ("overflows", c_int64),
        ("outer", c_void_p),
    )


@cache
def installed() -> ctypes.PyDLL:
    """The library, with its hooks in place for the rest of the process. torch must be loaded.

    The hooks count nothing until a counter is pushed. Raises CounterUnavailableError.
    """
    path = Path(__file__).with_name(f"hooks-{sys.platform}-{platform.machine()}.so")
    if not path.exists():
        raise CounterUnavailableError(f"there is no counter for {sys.platform} on this processor")
    try:
        library = _load(path)
        _redirect(library)
    except (OSError, ValueError) as error:
        raise CounterUnavailableError(f"the counter cannot be installed: {error}") from error
    return library


def new_counts() -> Counts:
    """Returns zeroed counts that are never freed, since a tensor may outlive the interpreter."""
    calloc = ctypes.CDLL(None).calloc
    calloc.argtypes, calloc.restype = (c_size_t, c_size_t), ctypes.POINTER(Counts)
    counts: Counts = calloc(1, ctypes.sizeof(Counts)).contents
    return counts


def _load(path: Path) -> ctypes.PyDLL:
    library = ctypes.PyDLL(str(path))
    library.memprof_set_originals.argtypes = (c_void_p,) * len(_HOOKS)
    library.memprof_push.argtypes = library.memprof_pop.argtypes = (ctypes.POINTER(Counts),)
    library.memprof_add.argtypes = (c_size_t, c_int64)
    # It ignores the second argument, which lets it be a weak reference's callback.
    library.memprof_remove.argtypes = (c_size_t, ctypes.py_object)
    library.memprof_blocks.restype = library.memprof_slots_in_use.restype = c_size_t
    return library


def _redirect(library: ctypes.PyDLL) -> None:
    """Installs the hooks. All symbols are looked up first, so a missing symbol changes nothing."""
    c10 = elf.LoadedLibrary("libc10.so")
    slots = [elf.LoadedLibrary(caller).call_slot(symbol) for caller, symbol, _ in _HOOKS]
    library.memprof_set_originals(*(c10.address_of(symbol) for _, symbol, _ in _HOOKS))
    for slot, (_, _, hook) in zip(slots, _HOOKS, strict=True):
        elf.write_pointer(slot, ctypes.addressof(ctypes.c_char.in_dll(library, hook)))
