"""Noting when storages die. On the CPU, the profiler misses it for those made before it started."""

import time
import weakref
from collections import Counter
from functools import partial

from torch._C._profiler import _RecordFunctionFast

from memprof.readers.live.objects import Census, Place
from memprof.readers.live.walk import DEATH_MARK
from memprof.recording.census import Storages
from memprof.recording.uncompiled import uncompiled


class DeathWatch:
    """A storage's Python object lives as long as the storage, so a weak reference tells."""

    def __init__(self, census: Census, storages: Storages) -> None:
        self._deaths = census.deaths
        self._references = []
        self._living: Counter[int] = Counter()  # several storages may wrap one foreign allocation
        numbers: dict[Place, int] = {}
        died = self._died
        for place, storage in storages:
            number = numbers.setdefault(place, len(numbers))
            self._living[number] += 1
            self._references.append(weakref.ref(storage, partial(died, number)))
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
