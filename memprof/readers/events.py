"""From the allocator's events to allocations with lifetimes."""

from dataclasses import dataclass

import numpy as np

from memprof.trace import BEFORE, NEVER, NONE, Allocations, Ints, Origin, Table, Totals, pick
from memprof.trace.columns import group_ids, mask_of, run_starts, strictly_increasing

MAX_TOTAL_BYTES = 1 << 61  # sums of sizes must fit in int64
MAX_TIME = NEVER - (1 << 40)


def check_range(time: Ints, size: Ints) -> None:
    if np.abs(size.astype(float)).sum() > MAX_TOTAL_BYTES:
        raise OverflowError("its sizes are beyond any real memory")
    if ((time > MAX_TIME) | (time < -MAX_TIME)).any():
        raise OverflowError("its times are beyond any real clock")


@dataclass(frozen=True, eq=False)
class MemoryEvents(Table):
    time: Ints
    bytes: Ints  # negative for a free
    device: Ints
    address: Ints
    tensor: Ints
    allocated: Ints
    reserved: Ints
    thread: Ints
    op: Ints
    frame: Ints
    call: Ints

    def in_order(self) -> "MemoryEvents":
        """Returns the events sorted by time, keeping the given order within a tie.

        Tied events are moved a nanosecond apart, so that times alone order every event and a peak
        between two of them is not lost.
        """
        check_range(self.time, self.bytes)
        events = self.take(np.argsort(self.time, kind="stable"))
        return events.replace(time=strictly_increasing(events.time))

    def totals(self) -> Totals:
        known = self.take(self.allocated >= 0)
        return Totals(known.device, known.time, known.allocated, known.reserved)


def pair(events: MemoryEvents, kind: Ints | None = None) -> tuple[Allocations, Ints]:
    """Pairs time-ordered events. Returns the allocations, and the first event of each.

    A free without an earlier allocation ends a preexisting allocation. Events without an address
    are paired by size and `kind`.
    """
    end_event = np.full(len(events), NONE)
    addressed = events.address != NONE
    sized = events.bytes != 0
    first_at_address = _pair_by_address(events, np.flatnonzero(addressed & sized), end_event)
    kind = np.zeros(len(events), np.int64) if kind is None else kind
    _pair_by_size(events, np.flatnonzero(~addressed & sized), kind, end_event)

    # Only the first event at an address can end a preexisting allocation. A later unmatched free
    # is of memory from an unprofiled thread, whose start is unknown.
    is_orphan = (events.bytes < 0) & (~addressed | mask_of(first_at_address, len(events)))
    is_orphan[end_event[end_event >= 0]] = False
    orphans, allocs = np.flatnonzero(is_orphan), np.flatnonzero(events.bytes > 0)
    first, last = np.append(orphans, allocs), np.append(orphans, end_event[allocs])
    alloc_event = np.append(np.full(len(orphans), NONE), allocs)
    allocations = Allocations.of(
        device=events.device[first],
        bytes=np.abs(events.bytes[first]),
        start=pick(events.time, alloc_event, BEFORE),
        end=pick(events.time, last, NEVER),
        address=events.address[first],
        tensor=events.tensor[first],
        origin=Origin.REPORTED,
        thread=pick(events.thread, alloc_event),
        op=pick(events.op, alloc_event),
        free_op=pick(events.op, last),
        frame=pick(events.frame, alloc_event),
        call=pick(events.call, alloc_event),
    )
    return allocations, first


def _pair_by_address(events: MemoryEvents, rows: Ints, end_event: Ints) -> Ints:
    """Ends each allocation at the next event with its address, even if its free was not recorded.
    Returns the first event at each address."""
    rows = rows[np.lexsort((events.address[rows], events.device[rows]))]
    is_first = run_starts(events.device[rows], events.address[rows])
    follows = ~is_first[1:] & (events.bytes[rows[:-1]] > 0)
    end_event[rows[:-1][follows]] = rows[1:][follows]
    return rows[is_first]


def _pair_by_size(events: MemoryEvents, rows: Ints, kind: Ints, end_event: Ints) -> None:
    """Pairs last-in, first-out, since backward frees saved tensors in reverse order of
    allocation."""
    group, _ = group_ids(events.device[rows], np.abs(events.bytes[rows]), kind[rows])
    order = np.argsort(group, kind="stable")
    rows, group = rows[order], group[order]
    is_alloc = events.bytes[rows] > 0
    depth = np.cumsum(np.where(is_alloc, 1, -1)) + ~is_alloc
    order = np.lexsort((depth, group))
    rows = rows[order]
    follows = ~run_starts(group[order], depth[order])[1:] & is_alloc[order][:-1]
    end_event[rows[:-1][follows]] = rows[1:][follows]
