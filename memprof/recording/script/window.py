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
from memprof.readers.live.walk import MARK, Walk
from memprof.recording import bookends
from memprof.recording.deaths import DeathWatch
from memprof.recording.holders.scanner import ReferrerScanner
from memprof.recording.live_scan import instances
from memprof.recording.script.activity import Kind
from memprof.recording.script.failures import Failure
from memprof.recording.script.profiler import Profiler
from memprof.recording.script.schedule import Reason
from memprof.recording.script.serials import Serials, numbered
from memprof.trace import BEFORE, NEVER, NONE, Ooms, Trace
from memprof.trace.clock import cutting, retimed_trace
from memprof.trace.joining import Part
from memprof.trace.nesting import union

_numbers = count()


class Entry(NamedTuple):
    """An activity that was recorded."""

    time: int  # of its end; until the profiler is read, the number of a mark
    updates: int
    turn: int
    kind: Kind | None  # None for a failure
    reason: Reason
    ends_step: bool = False


@dataclass(frozen=True, eq=False)
class Recorded:
    part: Part
    entries: list[Entry]


class Window:
    def __init__(self, serials: Serials, prefixes: dict[int, str]) -> None:
        self.number, self.thread = next(_numbers), threading.get_ident()
        self.entries: list[Entry] = []
        self.profiler: Profiler | None = None
        self._serials, self._walk = serials, Walk()
        self._live_scan, storages = bookends.opening(instances(Tensor, nn.Module, Optimizer))
        self._live_scan.prefixes = prefixes
        self._watch = DeathWatch(self._live_scan, storages)
        self.scanner = ReferrerScanner(self._live_scan, self._watch)
        self._opening = self._closing = serials.living(storages)
        self._marks = count()
        self._edges: list[int] = []  # the marks at which the profiler started and stopped
        self._failure: Failure | None = None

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
        with _RecordFunctionFast(f"{MARK}{number}"):
            return number

    def stop(self, for_good: bool) -> int:
        """Gives the number of operators since `start`."""
        profiler, self.profiler = self.profiler, None
        if profiler is None:
            return 0
        try:
            self._edges.append(self.mark())
            objects = instances(record_function, nn.Module, Optimizer, *[Tensor] * for_good)
            _end_scopes(objects)
        finally:
            if for_good:
                self.unwatch()
            raw = profiler.stop()
        operators, failures = self._walk.op_count, self.failures
        self._walk.add(raw)
        if self.failures > failures:
            self._live_scan.failures += ooms.details(raw)
        if for_good:
            self.scanner.finish(lambda _: objects)
        owned = bookends.close(self._live_scan, objects)
        if for_good:
            self._closing = self._serials.living(owned + self._serials.unknown(objects))
        return self._walk.op_count - operators

    def unwatch(self) -> None:
        self._watch.close()

    def discard(self, is_overrun: bool) -> None:
        self.unwatch()
        profiler, self.profiler = self.profiler, None
        if profiler:
            _end_scopes(instances(record_function))
            profiler.discard(is_overrun)

    def fail(self, failure: Failure | None) -> int:
        """For a window that is never started: its census is all that it shows."""
        self.unwatch()
        self.scanner.finish(lambda _: instances(Tensor))
        self._failure, number = failure, next(self._marks)
        self._walk.marks[number] = time.time_ns()
        return number

    def recorded(self) -> Recorded:
        marks = self._walk.marks
        frame = self._walk.stacks.of_stack(self._failure.stack) if self._failure else NONE
        trace = result.assemble(self._walk, self._live_scan)
        if self._failure:
            trace = replace(trace, ooms=self._ooms(trace, self._failure, frame))
        edges = np.array([marks[number] for number in self._edges], np.int64)
        looks = np.array(list(self._walk.looks.values()), np.int64).reshape(-1, 2)
        pauses = np.append(edges[1:-1:2], looks[:, 0]) + 1, np.append(edges[2::2], looks[:, 1])
        warp = cutting(*union(*pauses))
        trace = retimed_trace(trace, warp)
        entries = [each for each in self.entries if each.time in marks]
        times = warp(np.array([marks[each.time] for each in entries], np.int64)).tolist()
        allocations = trace.allocations
        opening = numbered(trace, allocations.start == BEFORE, self._opening)
        return Recorded(
            Part(trace, opening, numbered(trace, allocations.end == NEVER, self._closing)),
            [each._replace(time=at) for each, at in zip(entries, times, strict=True)],
        )

    def _ooms(self, trace: Trace, failure: Failure, frame: int) -> Ooms:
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
