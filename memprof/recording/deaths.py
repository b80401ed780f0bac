"""Noting when storages die, and when the garbage collector runs.

On the CPU, the profiler misses the end of a storage that is older than it, or that wraps NumPy's.
"""

import gc
import time
import weakref
from collections import Counter
from functools import partial
from itertools import count
from typing import Any

from torch._C._profiler import _RecordFunctionFast

from memprof.readers.live.objects import LiveScan, Place
from memprof.readers.live.walk import COLLECTOR_MARK, DEATH_MARK
from memprof.recording.live_scan import Storages
from memprof.recording.uncompiled import uncompiled


class DeathWatch:
    """A storage's Python object lives as long as the storage, so a weak reference tells."""

    def __init__(self, live_scan: LiveScan, storages: Storages) -> None:
        self._deaths = live_scan.deaths
        self._references: dict[int, weakref.ref[Any]] = {}  # by the id() of the storage
        self._living: Counter[int] = Counter()  # several storages may wrap one foreign allocation
        numbers: dict[Place, int] = {}
        for place, storage in storages:
            self._watch(storage, numbers.setdefault(place, len(numbers)))
        live_scan.watched = list(numbers)
        self._numbers = count(len(numbers))
        gc.callbacks.append(self._collects)

    def add(self, storages: dict[Place, list[Any]]) -> dict[int, Place]:
        """Gives the number of each place that has a storage not watched yet."""
        added = {}
        for place, own in storages.items():
            number = next(self._numbers)
            if sum(self._watch(storage, number) for storage in own):
                added[number] = place
        return added

    def close(self) -> None:
        self._references.clear()
        if self._collects in gc.callbacks:
            gc.callbacks.remove(self._collects)

    def _watch(self, storage: Any, number: int) -> bool:
        known = self._references.get(id(storage))
        if known is not None and known() is storage:
            return False
        self._living[number] += 1
        self._references[id(storage)] = weakref.ref(storage, partial(self._died, number))
        return True

    @uncompiled
    def _died(self, number: int, _: object) -> None:
        self._living[number] -= 1
        if not self._living[number]:
            # The mark is on the profiler's own clock, but other threads cannot leave one.
            self._deaths[number] = time.time_ns()
            with _RecordFunctionFast(f"{DEATH_MARK}{number}"):
                pass

    @uncompiled
    def _collects(self, phase: str, facts: dict[str, int]) -> None:
        with _RecordFunctionFast(f"{COLLECTOR_MARK}{phase}#{facts['generation']}"):
            pass
