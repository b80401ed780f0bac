"""Frees on threads that the profiler does not see. An accelerator's total still shows them."""

import numpy as np

from memprof.graph.matching import ops_named
from memprof.ledger.model import Rows, level_at
from memprof.semantics.operators import MAY_USE_BLAS
from memprof.trace import NEVER, Allocations, Ints, Mask, Origin, Trace, pick
from memprof.trace.columns import group_ids, marked, run_starts


def unseen_frees(trace: Trace, last_seen: Ints) -> Ints:
    """A time for each allocation, or NEVER. Where the total falls further than events explain, that
    much went of the blocks whose free is never reported, and which nothing uses again."""
    made, found = trace.allocations, np.full(len(trace.allocations), NEVER)
    totals = trace.totals.take(trace.totals.allocated >= 0)
    if trace.edition < 3 or not len(totals):  # it changes which rows are inferred
        return found
    is_reused = _is_reused(made)
    is_unreported = is_reused | (made.end == NEVER) | trace.gaps.hides_end(made.end)
    is_unreported &= made.origin == Origin.REPORTED
    # What a product makes and nothing is ever given may be a library's workspace.
    is_products = pick(ops_named(trace, MAY_USE_BLAS), made.op, False)
    is_unreported &= is_reused | ~is_products | (last_seen > made.start)
    lasting = Rows.of(bytes=made.bytes, start=made.start, end=np.where(is_reused, NEVER, made.end))
    for device in np.unique(totals.device).tolist():
        own, is_there = totals.take(totals.device == device), made.device == device
        unexplained = own.allocated - level_at(lasting.take(is_there), own.time)
        suspects = np.flatnonzero(is_there & is_unreported)
        # An address that is given out again proves a free. Those come first, then the newest.
        suspects = suspects[np.lexsort((-made.start[suspects], ~is_reused[suspects]))]
        idle_since = np.maximum(made.start, last_seen)[suspects]
        falls = _falls(unexplained, trace.gaps.part_at(own.time))
        for at in np.flatnonzero(falls).tolist():
            could = (idle_since < own.time[at]) & (made.end[suspects] >= own.time[at])
            could &= (found[suspects] == NEVER) & (made.bytes[suspects] <= falls[at])
            gone = suspects[could][_adding_up(made.bytes[suspects[could]], int(falls[at]))]
            found[gone] = np.maximum(last_seen[gone], own.time[at - 1]) + 1
    return found


def _is_reused(made: Allocations) -> Mask:
    """It ends only because another begins at its address."""
    key, keys = group_ids(
        np.tile(made.device, 2), np.tile(made.address, 2), np.append(made.end, made.start)
    )
    found: Mask = marked(key[len(made) :], len(keys))[key[: len(made)]] & (made.address >= 0)
    return found


def _falls(unexplained: Ints, part: Ints) -> Ints:
    """Below its lowest so far: what an unseen thread made itself, and frees, is no one's block."""
    pieces = np.split(unexplained, np.flatnonzero(run_starts(part))[1:])
    floors = map(np.minimum.accumulate, pieces)
    return np.concatenate([-np.diff(each, prepend=each[0]) for each in floors])


def _adding_up(sizes: Ints, wanted: int) -> list[int]:
    """The first of just that size, or else some that come to it: in turn, or the largest first."""
    if (sizes == wanted).any():
        return [int((sizes == wanted).argmax())]
    for order in (np.arange(len(sizes)), np.argsort(-sizes, kind="stable")):
        chosen, left = [], wanted
        for at, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
            if size <= left:
                chosen.append(at)
                left -= size
        if not left:
            return chosen
    return []
