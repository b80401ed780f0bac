"""Noting when storages die. On the CPU, the profiler misses it for those made before it started."""

import time
import weakref
from collections import Counter
from functools import partial

import torch
from torch._C._profiler import _RecordFunctionFast

from memprof.readers.live.objects import Census, Place, place_of
from memprof.readers.live.walk import DEATH_MARK
from memprof.recording.uncompiled import uncompiled


class DeathWatch:
    """A storage's Python object lives as long as the storage, so a weak reference tells."""

    def __init__(self, census: Census, tensors: list[torch.Tensor]) -> None:
        self._deaths = census.deaths
        self._references = []
        self._living: Counter[int] = Counter()  # several storages may wrap one foreign block
        numbers: dict[Place, int] = {}
        with torch._C.DisableTorchFunction():
            for tensor in tensors:
                number = numbers.setdefault(place_of(tensor), len(numbers))
                self._living[number] += 1
                self._references.append(
                    weakref.ref(tensor.untyped_storage(), partial(self._died, number))
                )
        census.watched = list(numbers)

    def close(self) -> None:
        self._references.clear()

    @uncompiled
    def _died(self, number: int, _: object) -> None:
        self._living[number] -= 1
        if not self._living[number]:
            # The mark is on the profiler's own clock, but other threads cannot leave one.
            self._deaths[number] = time.time_ns()
            with _RecordFunctionFast(f"{DEATH_MARK}{number}"):
                pass
