"""The peak of PyTorch's CPU memory on every thread, whether or not a profiler runs.

PyTorch keeps no such counter for the CPU. Its own report of CPU memory has no peak, formats a log
line for each block, and takes a lock that a fork can inherit. So `hooks.c` keeps the counter.
"""

from memprof.recording.cpu_counter.counter import CpuCounter
from memprof.recording.cpu_counter.hooks import CounterUnavailableError

__all__ = ["CounterUnavailableError", "CpuCounter"]
