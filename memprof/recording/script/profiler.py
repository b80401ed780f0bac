"""Switching PyTorch's profiler on and off, without a word on the script's stderr."""

import ctypes
import os
import sys
import threading
from contextlib import ExitStack, suppress
from functools import cache
from sys import getprofile
from typing import Any

import torch
from torch._C._autograd import _disable_profiler, _enable_profiler, _prepare_profiler

from memprof.recording.script.probes import with_original_module_call

# Kineto announces each start and stop, and the CPU allocator warns of each older allocation's free.
# Neither level can be set from Python once torch is loaded.
_KINETO_LEVEL, _KINETO_SILENT = "_ZN9libkineto6Logger14severityLevel_E", 6
_C10_LEVEL, _C10_ERRORS = "FLAGS_caffe2_log_level", 2
_IMPORTING_THREAD = threading.get_ident()  # this module is imported as torch is
_prepared = threading.Event()


def other_profiler() -> str | None:
    """The script's own profiler, if one is running on this thread."""
    if torch._C._autograd._profiler_enabled():
        return "torch profiler"
    monitoring = getattr(sys, "monitoring", None)  # where cProfile lives from Python 3.12 on
    if getprofile() is not None or (monitoring and monitoring.get_tool(monitoring.PROFILER_ID)):
        return "Python profiler"
    return None


class Profiler:
    """One stretch of profiling, from `start` to `stop` on the same thread."""

    def __init__(self) -> None:
        # Memory events of every device come with the CPU activity, and kernels are not needed.
        self._options = torch.autograd.profiler.profile(
            record_shapes=True, profile_memory=True, with_stack=True, use_kineto=True
        )
        self._tracer: object = None
        self._log_levels: tuple[int, int] | None = None

    def start(self) -> None:
        options = self._options
        _prepare(options)
        self._log_levels = _log_level(_KINETO_LEVEL).value, _log_level(_C10_LEVEL).value
        _log_level(_KINETO_LEVEL).value = _KINETO_SILENT
        with_original_module_call(_enable_profiler)(options.config(), options.kineto_activities)
        _log_level(_C10_LEVEL).value = max(self._log_levels[1], _C10_ERRORS)
        self._tracer = getprofile()
        # A script that saved the tracer could not put it back: it is no function.
        sys.getprofile = lambda: None if getprofile() is self._tracer else getprofile()

    def is_tracer_replaced(self) -> bool:
        return getprofile() is not self._tracer

    def stop(self) -> Any:
        """Gives the raw result."""
        profile_function: Any = getprofile()
        try:
            return _disable_profiler()
        finally:
            self.restore()
            if callable(
                profile_function
            ):  # not the tracer, and stopping has removed it all the same
                sys.setprofile(profile_function)

    def discard(self, is_preempted: bool) -> None:
        """From any state, since a signal's handler may have cut `start` short."""
        if not torch._C._autograd._profiler_enabled():
            self.restore()
            return
        if (
            is_preempted
        ):  # another thread's profiler has ended Kineto's trace, and stopping needs one
            _prepare(self._options)
        self.stop()

    def restore(self) -> None:
        if self._log_levels:
            _log_level(_KINETO_LEVEL).value, _log_level(_C10_LEVEL).value = self._log_levels
        sys.getprofile = getprofile


def _prepare(options: Any) -> None:
    """The first time, Kineto complains through C's stderr unless this thread loaded torch. What it
    then leaves out serves only remote control. Python's stderr is not touched."""
    with ExitStack() as undo:
        if (
            threading.get_ident() != _IMPORTING_THREAD
            and not _prepared.is_set()
            and sys.platform == "linux"
        ):
            libc = ctypes.CDLL(None)
            libc.fopen.restype = ctypes.c_void_p
            stderr = ctypes.c_void_p.in_dll(libc, "stderr")
            undo.callback(setattr, stderr, "value", stderr.value)
            stderr.value = libc.fopen(os.devnull.encode(), b"we") or stderr.value
        _prepare_profiler(options.config(), options.kineto_activities)
    _prepared.set()


@cache
def _log_level(symbol: str) -> ctypes.c_int:
    with suppress(OSError, ValueError):  # a build that does not export it stays talkative
        return ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), symbol)
    return ctypes.c_int()
