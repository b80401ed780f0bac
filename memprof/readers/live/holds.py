"""What the searches for holders found, as rows of the trace."""

import numpy as np

from memprof.readers.live.objects import LiveScan, Look
from memprof.readers.live.storages import allocation_at
from memprof.readers.live.tensors import Mentions
from memprof.readers.live.walk import Walk
from memprof.trace import NEVER, NONE, Allocations, Grip, Holds, Ints, Origin, pick
from memprof.trace.columns import scatter_max

_TEXTS = ("name", "expression", "variable", "function", "detail", "shape", "dtype")
_FULL_COLLECTION = 2


def with_foreign_ends(
    allocations: Allocations,
    live_scan: LiveScan,
    walk: Walk,
    mentions: Mentions,
    found: Ints,
    end: int,
) -> Allocations:
    """Memory such as NumPy's ends with the last storage that a search saw around it."""
    deaths = live_scan.deaths | walk.deaths
    watched = [
        (address, time, min(deaths[number], end - 1) if number in deaths else NEVER)
        for look, time in _timed(live_scan, walk, end)
        for number, (_, address) in look.watched.items()
    ]
    address, seen, died = np.array(watched, np.int64).reshape(-1, 3).T
    count = len(allocations)
    last = scatter_max(allocation_at(allocations, address, seen), died, count)
    is_known = np.isin(allocations.origin, (Origin.FOREIGN, Origin.SEEN))
    is_known &= last > np.maximum(scatter_max(found, mentions.time, count), allocations.start)
    return allocations.replace(end=np.where(is_known, last, allocations.end))


def holds(allocations: Allocations, live_scan: LiveScan, walk: Walk, end: int) -> Holds:
    timed = _timed(live_scan, walk, end)
    listed = [hold for look, _ in timed for hold in look.holds]
    time = np.array([time for look, time in timed for _ in look.holds], np.int64)
    address = np.array([hold.place[1] for hold in listed], np.int64)
    table = Holds.of(
        allocation=allocation_at(allocations, address, time),
        time=time,
        grip=[hold.grip for hold in listed],
        via=[hold.via for hold in listed],
        is_users=[hold.is_users for hold in listed],
        viewed=[hold.viewed for hold in listed],
        **{name: walk.strings.codes(getattr(hold, name) for hold in listed) for name in _TEXTS},
    )
    looks = np.array([time for _, time in timed], np.int64)
    return table.take(table.allocation >= 0).concat(_collected(allocations, walk, looks))


def _timed(live_scan: LiveScan, walk: Walk, end: int) -> list[tuple[Look, int]]:
    """The last search comes after the profiler, and any other has its mark."""
    times = {None: end} | {number: start for number, (start, _) in walk.looks.items()}
    return [(look, times[look.number]) for look in live_scan.looks if look.number in times]


def _collected(allocations: Allocations, walk: Walk, looks: Ints) -> Holds:
    """What the collector freed was in a cycle. That costs nothing where a full collection, which
    a script asks for, comes ahead of the next pass anyway."""
    time, starts, generation = np.array(sorted(walk.collections), np.int64).reshape(-1, 3).T
    mark = np.searchsorted(time, allocations.end, "right") - 1
    is_freed = (pick(starts, mark, 0) > 0) & (pick(np.append(starts[1:], 1), mark, 1) == 0)
    full = time[(generation == _FULL_COLLECTION) & (starts == 0)]
    next_full, next_look = (
        np.append(each, NEVER)[np.searchsorted(each, allocations.end)] for each in (full, looks)
    )
    rows = np.flatnonzero(is_freed & (next_full >= next_look))
    return Holds.of(
        allocation=rows,
        time=time[mark[rows]],
        grip=Grip.CYCLE,
        name=walk.strings.code("a reference cycle") if len(rows) else NONE,
        is_users=True,
    )
