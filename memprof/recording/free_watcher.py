"""Records when storages are freed, and when the garbage collector runs.

On the CPU, the profiler misses the free of a preexisting storage, or of one that wraps NumPy
memory.
"""

import gc
import time
import weakref
from collections import defaultdict
from functools import partial
from itertools import count
from typing import Any

from torch._C._profiler import _RecordFunctionFast

from memprof.readers.live.objects import LiveScan
from memprof.readers.live.parts import Location
from memprof.readers.live.walk import FREE_MARK, GC_MARK
from memprof.recording.live_scan import Storages
from memprof.recording.uncompiled import uncompiled


class FreeWatcher:
    """Watches storages by weak reference, since a storage's Python object lives as long as it."""

    def __init__(self, live_scan: LiveScan, storages: Storages) -> None:
        self._frees = live_scan.frees
        self._references: dict[int, weakref.ref[Any]] = {}  # by the id() of the storage
        # Several storages may wrap one foreign allocation.
        self._alive: defaultdict[int, int] = defaultdict(int)
        numbers: dict[Location, int] = {}
        for location, storage in storages:
            self._watch(storage, numbers.setdefault(location, len(numbers)))
        live_scan.watched = list(numbers)
        self._numbers = count(len(numbers))
        gc.callbacks.append(self._on_gc)

    def add(self, storages: dict[Location, list[Any]]) -> dict[int, Location]:
        """Watches more storages. Returns the locations that had an unwatched one, by mark
        number."""
        added = {}
        for location, own in storages.items():
            number = next(self._numbers)
            if sum(self._watch(storage, number) for storage in own):
                added[number] = location
        return added

    def close(self) -> None:
        self._references.clear()
        if self._on_gc in gc.callbacks:
            gc.callbacks.remove(self._on_gc)

    def _watch(self, storage: Any, number: int) -> bool:
        known = self._references.get(id(storage))
        if known is not None and known() is storage:
            return False
        self._alive[number] += 1
        self._references[id(storage)] = weakref.ref(storage, partial(self._on_free, number))
        return True

    @uncompiled
    def _on_free(self, number: int, _: object) -> None:
        self._alive[number] -= 1
        if not self._alive[number]:
            # The mark is on the profiler's clock, but only the profiled thread can record a mark,
            # so the wall clock is kept too.
            self._frees[number] = time.time_ns()
            with _RecordFunctionFast(f"{FREE_MARK}{number}"):
                pass

    @uncompiled
    def _on_gc(self, phase: str, info: dict[str, int]) -> None:
        with _RecordFunctionFast(f"{GC_MARK}{phase}#{info['generation']}"):
            pass
