"""Counts each byte once where several storages wrap the same memory."""

from bisect import bisect_left, bisect_right
from operator import itemgetter

import numpy as np

from memprof.trace import Allocations, Ints, Mask, pick
from memprof.trace.columns import expand, scatter_add

_Range = tuple[int, int, int]  # the start address, the end address, and the start time


def overlapping(known: Allocations, these: Mask, those: Mask) -> tuple[Ints, Ints]:
    """Returns each pair from `these` and `those` whose address ranges overlap, at any time."""
    first, stop = known.address, known.address + known.bytes
    own, other = np.flatnonzero(these), np.flatnonzero(those)
    own = own[np.argsort(first[own], kind="stable")]
    other_at, own_at = expand(
        np.searchsorted(np.maximum.accumulate(stop[own]), first[other], "right"),
        np.searchsorted(first[own], stop[other]),
    )
    own, other = own[own_at], other[other_at]
    is_shared = (stop[own] > first[other]) & (known.device[own] == known.device[other])
    return own[is_shared], other[is_shared]


def count_once(allocations: Allocations, is_wrapper: Mask, is_used: Mask) -> Allocations:
    """Shrinks wrappers of one array, such as sliding windows, to the bytes that no other wrapper
    covers for their whole lifetime. Longer-lived wrappers have priority, and then those that are
    used."""
    rows = np.flatnonzero(is_wrapper & (allocations.address > 0) & (allocations.bytes > 0))
    rows = rows[np.argsort(allocations.address[rows], kind="stable")]
    first, stop = allocations.address[rows], (allocations.address + allocations.bytes)[rows]
    joins = first[1:] < np.maximum.accumulate(stop)[:-1]
    if not joins.any():
        return allocations
    rows = rows[np.append(joins, False) | np.append(False, joins)]
    rows = rows[np.lexsort((~is_used[rows], allocations.start[rows], -allocations.end[rows]))]
    own, size = allocations.take(rows), allocations.bytes.copy()
    counted: list[_Range] = []
    wanted = own.address.tolist(), (own.address + own.bytes).tolist(), own.start.tolist()
    size[rows] = [_add_range(counted, *each) for each in zip(*wanted, strict=True)]
    return allocations.replace(bytes=size)


def _add_range(counted: list[_Range], first: int, stop: int, since: int) -> int:
    """Adds a range to the sorted `counted`. Returns the bytes of it that no earlier range
    covers."""
    low = bisect_left(counted, first, key=itemgetter(1))
    high = bisect_right(counted, stop, key=itemgetter(0))
    touched = counted[low:high]
    earlier = [each for each in touched if each[2] < since]
    pieces = [(a, min(b, first), t) for a, b, t in touched if t > since and a < first]
    pieces += [(max(a, stop), b, t) for a, b, t in touched if t > since and b > stop]
    covered = sum(min(b, stop) - max(a, first) for a, b, t in touched if t <= since)
    # Ranges with one start time are joined, so that thousands of windows stay one range.
    edges = [first, stop, *(edge for a, b, t in touched if t == since for edge in (a, b))]
    edges = [min(edges), *(edge for a, b, _ in earlier for edge in (a, b)), max(edges)]
    pieces += [(a, b, since) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]
    counted[low:high] = sorted(pieces + earlier)
    return stop - first - covered


def split_from_enclosing(allocations: Allocations, enclosing: Ints) -> Allocations:
    """Moves each allocation's bytes out of the `enclosing` allocation, whose lifetime it takes.
    An example is the weights in a memory-mapped file, which is reported as one allocation."""
    taken = scatter_add(enclosing, allocations.bytes, len(allocations))
    return allocations.replace(
        bytes=(allocations.bytes - taken).clip(0),
        start=np.where(enclosing >= 0, pick(allocations.start, enclosing), allocations.start),
        end=np.where(enclosing >= 0, pick(allocations.end, enclosing), allocations.end),
    )
