"""Infers frees on threads that the profiler does not see, such as a worker's or a collective's.

A block without a free event ends after its last use, if there is proof that it was freed. On an
accelerator, the allocator's total is such proof. The CPU allocator counts only the events that it
reports.
"""

import numpy as np

from memprof.graph.matching import ops_named
from memprof.graph.run_index import RunIndex
from memprof.inference.lifetimes.overlaps import overlapping
from memprof.inference.table import Rows, level_at
from memprof.semantics.distributed import COLLECTIVES
from memprof.semantics.operators import MAY_USE_BLAS
from memprof.trace import NEVER, Allocations, Ints, Mask, Origin, Trace, pick
from memprof.trace.columns import group_ids, mask_of, run_starts
from memprof.trace.nesting import covered


def unseen_frees(run: RunIndex, last_seen: Ints) -> Ints:
    """Returns the time of each allocation's unreported free, or NEVER."""
    trace, made = run.trace, run.trace.allocations
    is_reused = _is_reused(made)
    is_unreported = (is_reused | run.lifetimes.is_never_freed) & (made.origin == Origin.REPORTED)
    is_uncounted = ~np.isin(made.device, trace.totals.device[trace.totals.allocated >= 0])
    candidates = is_unreported & is_uncounted & ~run.lifetimes.is_preexisting
    end = np.where(_is_overwritten(run, candidates, last_seen), last_seen + 1, made.end)
    is_freed = (end < made.end) | (candidates & _outlives_similar_blocks(run, end, last_seen))
    by_totals = _by_totals(trace, is_unreported, is_reused, last_seen)
    return np.where(is_freed, np.maximum(last_seen, made.start) + 1, by_totals)


def _is_overwritten(run: RunIndex, candidates: Mask, last_seen: Ints) -> Mask:
    """Selects the blocks of which a part was allocated again. This needs tensor ids, since nothing
    else shows a block's last use."""
    made = run.trace.allocations
    own, other = overlapping(made, candidates & run.has_tensor_ids, made.origin == Origin.REPORTED)
    is_later = (made.start[other] > last_seen[own]) & (made.start[other] <= made.end[own])
    is_later &= made.start[other] > made.start[own]
    return mask_of(own[is_later], len(made))


def _outlives_similar_blocks(run: RunIndex, end: Ints, last_seen: Ints) -> Mask:
    """Selects the blocks that were passed to a collective's thread and stay unused into an
    optimizer step, although other blocks of the same size and origin were freed before it."""
    made, ops = run.trace.allocations, run.trace.ops
    is_collective = ops_named(run.trace, COLLECTIVES)
    in_collective = covered(ops.start[is_collective], ops.end[is_collective], made.start)
    in_collective |= run.usage.used_by(is_collective)
    if not in_collective.any():
        return in_collective
    next_update = run.phases.next_update(made.start)
    kind, kinds = group_ids(made.frame, pick(ops.name, made.op), made.bytes)
    has_freed_peer = mask_of(kind[in_collective & (end < next_update)], len(kinds))[kind]
    found: Mask = in_collective & has_freed_peer & (last_seen < next_update) & (end > next_update)
    return found


def _by_totals(trace: Trace, is_unreported: Mask, is_reused: Mask, last_seen: Ints) -> Ints:
    """Where the allocator's total drops by more than events explain, frees blocks that add up to
    the difference. Returns their times, and NEVER for the rest."""
    made, found = trace.allocations, np.full(len(trace.allocations), NEVER)
    totals = trace.totals.take(trace.totals.allocated >= 0)
    if not len(totals):
        return found
    # A block that a matmul allocates and no operator uses may be a library's workspace.
    is_from_matmul = pick(ops_named(trace, MAY_USE_BLAS), made.op, False)
    is_unreported = is_unreported & (is_reused | ~is_from_matmul | (last_seen > made.start))
    by_events = Rows.of(
        bytes=made.bytes, start=made.start, end=np.where(is_reused, NEVER, made.end)
    )
    for device in np.unique(totals.device).tolist():
        own, on_device = totals.take(totals.device == device), made.device == device
        unexplained = own.allocated - level_at(by_events.take(on_device), own.time)
        candidates = np.flatnonzero(on_device & is_unreported)
        # An address that is allocated again proves a free. Those come first, then the newest.
        candidates = candidates[np.lexsort((-made.start[candidates], ~is_reused[candidates]))]
        idle_since = np.maximum(made.start, last_seen)[candidates]
        drops = _drops(unexplained, trace.gaps.window_at(own.time))
        for at in np.flatnonzero(drops).tolist():
            is_possible = (idle_since < own.time[at]) & (made.end[candidates] >= own.time[at])
            is_possible &= (found[candidates] == NEVER) & (made.bytes[candidates] <= drops[at])
            freed = candidates[is_possible][
                _subset_with_sum(made.bytes[candidates[is_possible]], int(drops[at]))
            ]
            found[freed] = np.maximum(last_seen[freed], own.time[at - 1]) + 1
    return found


def _is_reused(made: Allocations) -> Mask:
    """Selects the allocations that end only because another starts at the same address."""
    key, keys = group_ids(
        np.tile(made.device, 2), np.tile(made.address, 2), np.append(made.end, made.start)
    )
    found: Mask = mask_of(key[len(made) :], len(keys))[key[: len(made)]] & (made.address >= 0)
    return found


def _drops(unexplained: Ints, window: Ints) -> Ints:
    """Returns each drop below the minimum so far. Smaller drops are memory that an unseen thread
    allocated and freed itself, which has no recorded block."""
    pieces = np.split(unexplained, np.flatnonzero(run_starts(window))[1:])
    minima = map(np.minimum.accumulate, pieces)
    return np.concatenate([-np.diff(each, prepend=each[0]) for each in minima])


def _subset_with_sum(sizes: Ints, wanted: int) -> list[int]:
    """Returns the positions of sizes that add up to `wanted`: the first exact match, or else a
    greedy choice in the given order or from the largest down."""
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
