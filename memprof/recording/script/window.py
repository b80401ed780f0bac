"""One unbroken stretch of recording, with a census at each end.

The profiler gives its events only as it stops. So it is stopped and started again to read them,
while the script stands still: nothing is missed, and that time is cut from the clock.
"""

import threading
import time
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch._C._profiler import _RecordFunctionFast
from torch.optim import Optimizer
from torch.profiler import record_function

from memprof.readers.live import ooms, result
from memprof.readers.live.walk import TIME_MARK, EventTreeWalk
from memprof.recording import bookends
from memprof.recording.free_watcher import FreeWatcher
from memprof.recording.holders.scanner import ReferrerScanner
from memprof.recording.live_scan import instances
from memprof.recording.script.activity import Kind
from memprof.recording.script.failures import OomError
from memprof.recording.script.profiler import Profiler
from memprof.recording.script.schedule import Reason
from memprof.recording.script.storage_ids import StorageIds, ids_of_allocations
from memprof.trace import BEFORE, NEVER, NONE, Ooms, Trace
from memprof.trace.clock import cutting, retimed_trace
from memprof.trace.joining import Part
from memprof.trace.nesting import union

_numbers = count()


class Entry(NamedTuple):
    """An activity that was recorded."""

    time: int  # of its end; until the profiler is read, the number of a mark
    updates: int
    iteration: int
    kind: Kind | None  # None for a failure
    reason: Reason
    ends_step: bool = False


@dataclass(frozen=True, eq=False)
class RecordedWindow:
    part: Part
    entries: list[Entry]


class Window:
    def __init__(self, storage_ids: StorageIds, prefixes: dict[int, str]) -> None:
        self.number, self.thread = next(_numbers), threading.get_ident()
        self.entries: list[Entry] = []
        self.profiler: Profiler | None = None
        self._storage_ids, self._walk = storage_ids, EventTreeWalk()
        self._live_scan, storages = bookends.opening(instances(Tensor, nn.Module, Optimizer))
        self._live_scan.prefixes = prefixes
        self._watch = FreeWatcher(self._live_scan, storages)
        self.scanner = ReferrerScanner(self._live_scan, self._watch)
        self._opening = self._closing = storage_ids.assign(storages)
        self._marks = count()
        self._edges: list[int] = []  # the marks at which the profiler started and stopped
        self._failure: OomError | None = None

    @property
    def failures(self) -> int:
        return len(self._walk.ooms)

    def start(self) -> None:
        self.profiler = Profiler()
        self.profiler.start()
        self._edges.append(self.mark())

    def mark(self) -> int:
        """The present, on the profiler's own clock."""
        number = next(self._marks)
        with _RecordFunctionFast(f"{TIME_MARK}{number}"):
            return number

    def stop(self, is_final: bool) -> int:
        """Gives the number of operators since `start`."""
        profiler, self.profiler = self.profiler, None
        if profiler is None:
            return 0
        try:
            self._edges.append(self.mark())
            objects = instances(record_function, nn.Module, Optimizer, *[Tensor] * is_final)
            _end_scopes(objects)
        finally:
            if is_final:
                self.unwatch()
            raw = profiler.stop()
        operators, failures = self._walk.op_count, self.failures
        self._walk.add(raw)
        if self.failures > failures:
            self._live_scan.failures += ooms.details(raw)
        if is_final:
            self.scanner.finish(lambda _: objects)
        owned = bookends.close(self._live_scan, objects)
        if is_final:
            self._closing = self._storage_ids.assign(owned + self._storage_ids.unassigned(objects))
        return self._walk.op_count - operators

    def unwatch(self) -> None:
        self._watch.close()

    def discard(self, is_preempted: bool) -> None:
        self.unwatch()
        profiler, self.profiler = self.profiler, None
        if profiler:
            _end_scopes(instances(record_function))
            profiler.discard(is_preempted)

    def fail(self, failure: OomError | None) -> int:
        """For a window that is never started: its census is all that it shows."""
        self.unwatch()
        self.scanner.finish(lambda _: instances(Tensor))
        self._failure, number = failure, next(self._marks)
        self._walk.marks[number] = time.time_ns()
        return number

    def recorded(self) -> RecordedWindow:
        marks = self._walk.marks
        frame = self._walk.stacks.of_stack(self._failure.stack) if self._failure else NONE
        trace = result.assemble(self._walk, self._live_scan)
        if self._failure:
            trace = replace(trace, ooms=self._ooms(trace, self._failure, frame))
        edges = np.array([marks[number] for number in self._edges], np.int64)
        searches = np.array(list(self._walk.searches.values()), np.int64).reshape(-1, 2)
        pauses = (
            np.append(edges[1:-1:2], searches[:, 0]) + 1,
            np.append(edges[2::2], searches[:, 1]),
        )
        warp = cutting(*union(*pauses))
        trace = retimed_trace(trace, warp)
        entries = [each for each in self.entries if each.time in marks]
        times = warp(np.array([marks[each.time] for each in entries], np.int64)).tolist()
        allocations = trace.allocations
        opening = ids_of_allocations(trace, allocations.start == BEFORE, self._opening)
        return RecordedWindow(
            Part(
                trace, opening, ids_of_allocations(trace, allocations.end == NEVER, self._closing)
            ),
            [each._replace(time=at) for each, at in zip(entries, times, strict=True)],
        )

    def _ooms(self, trace: Trace, failure: OomError, frame: int) -> Ooms:
        return Ooms.of(
            device=[trace.strings.code(failure.device)],
            time=trace.end - 1,
            requested=failure.requested,
            free=failure.free,
            reserved=self._live_scan.totals.get(failure.device, (NONE, NONE))[1],
            frame=frame,
        )


def _end_scopes(objects: list[Any]) -> None:
    """A scope that outlives its profiler would later write into that one's freed records."""
    with torch._C.DisableTorchFunction():
        for scope in objects:
            if issubclass(type(scope), record_function) and vars(scope).get("record") is not None:
                torch.ops.profiler._record_function_exit._RecordFunction(scope.record)
