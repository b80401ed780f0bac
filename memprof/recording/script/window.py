"""A capture window of `memprof run`, which is read in parts and joined with other windows.

The profiler returns its events only when it stops. So it is stopped and restarted to read them
while the script is paused. No event is missed, and the pause is cut from the clock.
"""

import threading
import time
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from torch._C._profiler import _RecordFunctionFast

from memprof.readers.live import ooms, result
from memprof.readers.live.model_names import ModelNames
from memprof.readers.live.walk import TIME_MARK, EventTreeWalk
from memprof.recording.capture import CaptureWindow, end_open_scopes, scanned_objects
from memprof.recording.script.activity import ActivityKind
from memprof.recording.script.failures import OomError
from memprof.recording.script.profiler import Profiler
from memprof.recording.script.schedule import Reason
from memprof.recording.script.storage_ids import StorageIds, ids_of_allocations
from memprof.trace import BEFORE, NEVER, NONE, Ooms, Trace
from memprof.trace.clock import retimed_trace, time_map_without
from memprof.trace.joining import Part
from memprof.trace.nesting import union

window_numbers = count()  # in the order of time


class Entry(NamedTuple):
    """An activity that was recorded."""

    time: int  # of its end; until the profiler is read, the number of a mark
    updates: int
    iteration: int
    kind: ActivityKind | None  # None for an out-of-memory error, or a live-tensor scan
    reason: Reason
    ends_step: bool = False


@dataclass(frozen=True, eq=False)
class RecordedWindow:
    number: int
    part: Part
    entries: list[Entry]


class Window:
    def __init__(self, storage_ids: StorageIds, names: ModelNames) -> None:
        self.number, self.thread = next(window_numbers), threading.get_ident()
        self.entries: list[Entry] = []
        self.profiler: Profiler | None = None
        self._storage_ids, self._walk = storage_ids, EventTreeWalk()
        self.capture, storages = CaptureWindow.open()
        self.capture.live_scan.names = names
        self._opening_ids = self._closing_ids = storage_ids.assign(storages)
        self._marks = count()
        self._edges: list[int] = []  # the marks at which the profiler started and stopped
        self._oom: OomError | None = None

    @property
    def oom_count(self) -> int:
        return len(self._walk.ooms)

    def start(self) -> None:
        self.profiler = Profiler()
        self.capture.start(self.profiler.start)
        self._edges.append(self.mark())

    def mark(self) -> int:
        """Records the present on the profiler's clock, and returns the number of that mark."""
        number = next(self._marks)
        with _RecordFunctionFast(f"{TIME_MARK}{number}"):
            return number

    def stop(self, is_final: bool) -> int:
        """Stops and reads the profiler. Returns the number of operators since `start`."""
        profiler, self.profiler = self.profiler, None
        if profiler is None:
            return 0
        try:
            self._edges.append(self.mark())
            objects = scanned_objects() if is_final else None
            end_open_scopes()
        except BaseException:
            profiler.stop()
            raise
        operators_before = self._walk.op_count
        storages = self.capture.stop(lambda: self._read(profiler.stop()), objects, is_final)
        if objects is not None:
            storages += self._storage_ids.unassigned(objects)
            self._closing_ids = self._storage_ids.assign(storages)
        return self._walk.op_count - operators_before

    def _read(self, raw: Any) -> None:
        ooms_before = self.oom_count
        self._walk.add(raw)
        if self.oom_count > ooms_before:
            self.capture.live_scan.failures += ooms.details(raw)

    def discard(self, is_preempted: bool) -> None:
        self.capture.abandon()
        profiler, self.profiler = self.profiler, None
        if profiler:
            end_open_scopes()
            profiler.discard(is_preempted)

    def close_unstarted(self, oom: OomError | None) -> int:
        """Ends a window that shows only its live-tensor scan and `oom`. Returns a mark for now."""
        self.capture.close_unstarted()
        self._oom, number = oom, next(self._marks)
        self._walk.marks[number] = time.time_ns()
        return number

    def recorded(self) -> RecordedWindow:
        """Returns what has been read so far, with memprof's own pauses cut from the clock."""
        marks = self._walk.marks
        frame = self._walk.stacks.of_stack(self._oom.stack) if self._oom else NONE
        trace = result.assemble(self._walk, self.capture.live_scan)
        if self._oom:
            trace = replace(trace, ooms=self._ooms(trace, self._oom, frame))
        edges = np.array([marks[number] for number in self._edges], np.int64)
        searches = np.array(list(self._walk.searches.values()), np.int64).reshape(-1, 2)
        pauses = (
            np.append(edges[1:-1:2], searches[:, 0]) + 1,
            np.append(edges[2::2], searches[:, 1]),
        )
        warp = time_map_without(*union(*pauses))
        trace = retimed_trace(trace, warp)
        entries = [each for each in self.entries if each.time in marks]
        times = warp(np.array([marks[each.time] for each in entries], np.int64)).tolist()
        allocations = trace.allocations
        opening = ids_of_allocations(trace, allocations.start == BEFORE, self._opening_ids)
        return RecordedWindow(
            self.number,
            Part(
                trace,
                opening,
                ids_of_allocations(trace, allocations.end == NEVER, self._closing_ids),
            ),
            [each._replace(time=at) for each, at in zip(entries, times, strict=True)],
        )

    def _ooms(self, trace: Trace, failure: OomError, frame: int) -> Ooms:
        return Ooms.of(
            device=[trace.strings.code(failure.device)],
            time=trace.end - 1,
            requested=failure.requested,
            free=failure.free,
            reserved=self.capture.live_scan.totals.get(failure.device, (NONE, NONE))[1],
            frame=frame,
        )
