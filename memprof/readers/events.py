"""From the allocator's events to allocations with lifetimes."""

from dataclasses import dataclass

import numpy as np

from memprof.trace import BEFORE, NEVER, NONE, Allocations, Ints, Origin, Table, Totals, pick
from memprof.trace.columns import group_ids, mask_of, run_starts, strictly_rising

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
        """By time, keeping the given order within a tie.

        Tied events are moved a nanosecond apart, so that times alone order every event and a
        peak between two of them is not lost.
        """
        check_range(self.time, self.bytes)
        events = self.take(np.argsort(self.time, kind="stable"))
        return events.replace(time=strictly_rising(events.time))

    def totals(self) -> Totals:
        known = self.take(self.allocated >= 0)
        return Totals(known.device, known.time, known.allocated, known.reserved)


def pair(events: MemoryEvents, kind: Ints | None = None) -> tuple[Allocations, Ints]:
    """Allocations from events in order, and for each the event that first tells of it.

    A free that follows no allocation ends an allocation from before the window. Events without an
    address pair up by size and `kind`.
    """
    closer = np.full(len(events), NONE)
    addressed = events.address != NONE
    sized = events.bytes != 0
    first_there = _pair_by_address(events, np.flatnonzero(addressed & sized), closer)
    kind = np.zeros(len(events), np.int64) if kind is None else kind
    _pair_by_size(events, np.flatnonzero(~addressed & sized), kind, closer)

    # Only an address's first event can end an allocation from before the window. A later free that
    # follows none is of memory from an unseen thread, whose start is unknown.
    is_orphan = (events.bytes < 0) & (~addressed | mask_of(first_there, len(events)))
    is_orphan[closer[closer >= 0]] = False
    orphans, births = np.flatnonzero(is_orphan), np.flatnonzero(events.bytes > 0)
    first, last = np.append(orphans, births), np.append(orphans, closer[births])
    born = np.append(np.full(len(orphans), NONE), births)
    allocations = Allocations.of(
        device=events.device[first],
        bytes=np.abs(events.bytes[first]),
        start=pick(events.time, born, BEFORE),
        end=pick(events.time, last, NEVER),
        address=events.address[first],
        tensor=events.tensor[first],
        origin=Origin.REPORTED,
        thread=pick(events.thread, born),
        op=pick(events.op, born),
        free_op=pick(events.op, last),
        frame=pick(events.frame, born),
        call=pick(events.call, born),
    )
    return allocations, first


def _pair_by_address(events: MemoryEvents, rows: Ints, closer: Ints) -> Ints:
    """The next event at an address ends its allocation, even if the free itself went unseen.
    Gives the first event at each address."""
    rows = rows[np.lexsort((events.address[rows], events.device[rows]))]
    is_first = run_starts(events.device[rows], events.address[rows])
    follows = ~is_first[1:] & (events.bytes[rows[:-1]] > 0)
    closer[rows[:-1][follows]] = rows[1:][follows]
    return rows[is_first]


def _pair_by_size(events: MemoryEvents, rows: Ints, kind: Ints, closer: Ints) -> None:
    """Like brackets: backward frees saved tensors in the reverse of their making."""
    group, _ = group_ids(events.device[rows], np.abs(events.bytes[rows]), kind[rows])
    order = np.argsort(group, kind="stable")
    rows, group = rows[order], group[order]
    opens = events.bytes[rows] > 0
    depth = np.cumsum(np.where(opens, 1, -1)) + ~opens
    order = np.lexsort((depth, group))
    rows = rows[order]
    follows = ~run_starts(group[order], depth[order])[1:] & opens[order][:-1]
    closer[rows[:-1][follows]] = rows[1:][follows]
