"""Taking time out of a recording."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from memprof.trace.columns import BEFORE, NEVER, Ints, Table, pick
from memprof.trace.model import Trace

Warp = Callable[[Ints], Ints]
_Table = TypeVar("_Table", bound=Table)
_TIMES = ("start", "end", "time", "last_use")


def cutting(start: Ints, end: Ints) -> Warp:
    """Gives the times that there would be without these sorted, separate stretches."""
    length = end - start
    earlier = np.cumsum(length) - length

    def warp(time: Ints) -> Ints:
        at = np.searchsorted(start, time, "right") - 1
        lost = pick(earlier, at, 0) + (time - pick(start, at)).clip(0, pick(length, at, 0))
        return np.where((time == BEFORE) | (time == NEVER), time, time - lost)

    return warp


def retimed(table: _Table, warp: Warp) -> _Table:
    return table.replace(**{n: warp(c) for n, c in table.columns().items() if n in _TIMES})


def retimed_trace(trace: Trace, warp: Warp) -> Trace:
    start, end = warp(np.array([trace.start, trace.end])).tolist()
    tables = {name: retimed(getattr(trace, name), warp) for name in Trace.table_types()}
    return replace(trace, start=start, end=end, **tables)
