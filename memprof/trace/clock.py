"""Removing time spans from a recording's clock."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from memprof.trace.columns import BEFORE, NEVER, Ints, Table, pick
from memprof.trace.model import Trace

TimeMap = Callable[[Ints], Ints]
_Table = TypeVar("_Table", bound=Table)
_TIMES = ("start", "end", "time", "last_use")


def time_map_without(start: Ints, end: Ints) -> TimeMap:
    """Returns a function that maps times to a clock without these sorted, disjoint spans."""
    length = end - start
    earlier = np.cumsum(length) - length

    def time_map(time: Ints) -> Ints:
        at = np.searchsorted(start, time, "right") - 1
        removed = pick(earlier, at, 0) + (time - pick(start, at)).clip(0, pick(length, at, 0))
        return np.where((time == BEFORE) | (time == NEVER), time, time - removed)

    return time_map


def retimed(table: _Table, time_map: TimeMap) -> _Table:
    """Returns the table with `time_map` applied to each of its time columns."""
    return table.replace(**{n: time_map(c) for n, c in table.columns().items() if n in _TIMES})


def retimed_trace(trace: Trace, time_map: TimeMap) -> Trace:
    start, end = time_map(np.array([trace.start, trace.end])).tolist()
    tables = {name: retimed(getattr(trace, name), time_map) for name in Trace.table_types()}
    return replace(trace, start=start, end=end, **tables)
