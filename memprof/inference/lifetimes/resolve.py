"""Infers the lifetimes of the allocations for which the allocator reported no events.

On the CPU, freeing an allocation from before the recording emits no event, and NumPy's memory emits
none at either end. If these stayed alive for ever, they would be counted together with their
successors.
"""

from typing import NamedTuple

import numpy as np

from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.inference.lifetimes import ends, overlaps
from memprof.inference.lifetimes.unseen_frees import unseen_frees
from memprof.inference.pairs import Pairs
from memprof.trace import (
    BEFORE,
    NEVER,
    NONE,
    Allocations,
    Category,
    Evidence,
    Ints,
    Mask,
    Origin,
    pick,
)
from memprof.trace.columns import mask_of, scatter_max, scatter_min


class _Neighbours(NamedTuple):
    """What the reported allocations at the same addresses show about each unreported allocation."""

    follows_free: Mask  # another allocation was freed there before the first mention
    reused_at: Ints  # when another was allocated there after the last mention, or NEVER
    enclosing: Ints  # the live allocation that contains it


def resolve_lifetimes(run: RunIndex, labels: Labels, pairs: Pairs) -> tuple[Allocations, Mask]:
    """Returns the allocations with inferred lifetimes, and a mask of those whose end is
    inferred."""
    lifetimes, recorded = run.lifetimes, run.trace.allocations
    first_seen, last_seen = _first_and_last_mention(run)
    known = recorded.replace(end=np.minimum(recorded.end, unseen_frees(run, last_seen)))
    is_unreported = (
        (known.origin != Origin.REPORTED) & lifetimes.is_never_freed & (known.address != NONE)
    )
    if not is_unreported.any():
        none_enclosed = np.full(len(known), NONE)
        return _counted_once(run, labels, known, none_enclosed), known.end < recorded.end
    neighbours = _neighbours(known, is_unreported, first_seen, last_seen)

    has_live_scan = run.trace.has(Evidence.LIVE_SCAN)
    is_inferred = is_unreported & ((known.origin != Origin.COUNTED) | (not has_live_scan))
    # A batch that the live-tensor scan missed came later, from a thread that is not profiled.
    is_late = is_inferred & (neighbours.follows_free | (labels.of(Category.INPUT) & has_live_scan))
    start = np.where(is_late & lifetimes.is_preexisting, first_seen, known.start)

    replaced = np.minimum(
        ends.of_preexisting_gradients(run, labels, pairs, last_seen),
        ends.of_preexisting_buckets(run, last_seen),
    ).clip(max=ends.of_preexisting_averages(run, labels, last_seen))
    is_foreign = is_unreported & (is_late | ~lifetimes.is_preexisting)
    end = np.minimum(
        np.where(is_inferred & lifetimes.on_cpu, replaced, NEVER),
        ends.of_foreign_batches(run, is_foreign, start, last_seen),
    ).clip(max=ends.of_unheld(run, last_seen))
    is_overwritten = (neighbours.reused_at < known.end) & (neighbours.reused_at <= end)
    end = np.where(is_overwritten, last_seen + 1, end)
    has_ended = is_unreported & (end < known.end) & (last_seen < known.end.clip(max=run.trace.end))
    resolved = known.replace(start=start, end=np.where(has_ended, end, known.end))
    enclosing = np.where(is_inferred, neighbours.enclosing, NONE)
    return _counted_once(run, labels, resolved, enclosing), resolved.end < recorded.end


def _first_and_last_mention(run: RunIndex) -> tuple[Ints, Ints]:
    """Returns when an operator, a reported role or a holder scan first and last mentioned each
    allocation."""
    trace, count = run.trace, len(run.trace.allocations)
    seen = np.append(trace.roles.allocation, trace.holds.allocation)
    time = np.append(trace.roles.time, trace.holds.time)
    first_used = pick(trace.ops.start, run.usage.first_user, NEVER)
    return (
        np.minimum(first_used, scatter_min(seen, time, count, NEVER)),
        np.maximum(run.usage.last_time, scatter_max(seen, time, count, trace.start)),
    )


def _neighbours(
    known: Allocations, is_unreported: Mask, first_seen: Ints, last_seen: Ints
) -> _Neighbours:
    """Relies on the allocator never handing out memory that is in use."""
    # The free event of a preexisting block can have the size of a block at that address in an
    # earlier profile, and so seem to overlap its neighbours.
    is_reported = known.origin == Origin.REPORTED
    certain = known.replace(bytes=np.where(is_reported & (known.start == BEFORE), 1, known.bytes))
    own, other = overlaps.overlapping(certain, is_unreported, is_reported)
    is_before, is_after = known.end[other] <= first_seen[own], known.start[other] > last_seen[own]
    is_around = ~is_before & ~is_after & (known.address[other] <= known.address[own])
    return _Neighbours(
        follows_free=mask_of(own[is_before], len(known)),
        reused_at=scatter_min(own[is_after], known.start[other[is_after]], len(known), NEVER),
        enclosing=scatter_max(own[is_around], other[is_around], len(known)),
    )


def _counted_once(
    run: RunIndex, labels: Labels, known: Allocations, enclosing: Ints
) -> Allocations:
    """An allocation inside an `enclosing` one has no bytes of its own, unless it is model or
    optimizer state."""
    is_state = labels.of(Category.PARAMETER, Category.BUFFER, Category.OPTIMIZER_STATE)
    is_split = is_state & ~pick(is_state, enclosing, True)
    known = known.replace(bytes=np.where((enclosing >= 0) & ~is_split, 0, known.bytes))
    is_wrapper = (known.origin != Origin.REPORTED) & run.lifetimes.on_cpu
    known = overlaps.count_once(known, is_wrapper, is_state | (run.usage.first_use >= 0))
    return overlaps.split_from_enclosing(known, np.where(is_split, enclosing, NONE))
