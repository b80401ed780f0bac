"""When allocations came and went that the allocator did not report.

On the CPU, freeing an allocation from before the window emits nothing, and NumPy's memory emits
nothing at either end. Left alive for ever, these would be counted with their successors.
"""

import numpy as np

from memprof.categories.exchange import made_as_bucket, made_by_fsdp
from memprof.categories.labels import Labels
from memprof.categories.pairs import Pairs
from memprof.graph.matching import ops_named, scopes_named
from memprof.graph.structure import Structure
from memprof.ledger import overlaps
from memprof.semantics.distributed import ALL_REDUCE, COLLECTIVES
from memprof.semantics.optimizers import ZERO_GRAD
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
from memprof.trace.columns import expand, greatest, group_ids, join, least, marked, run_starts
from memprof.trace.nesting import covered


def settle(run: Structure, labels: Labels, pairs: Pairs) -> tuple[Allocations, Mask]:
    """The allocations with their inferred lifetimes, and which of them ended by inference."""
    allocations, roles, count = run.trace.allocations, run.trace.roles, len(run.trace.allocations)
    released = _released_by_workers(run, labels)
    allocations = allocations.replace(
        end=np.where(released, run.usage.last_time + 1, allocations.end)
    )
    is_silent = (
        (allocations.origin != Origin.REPORTED) & run.lives.is_open & (allocations.address != -1)
    )
    if not is_silent.any():
        return _without_aliases(run, labels, allocations, np.full(count, NONE)), released
    first_seen = pick(run.trace.ops.start, run.usage.first_user, NEVER)
    first_seen = np.minimum(first_seen, least(roles.allocation, roles.time, count, NEVER))
    last_seen = greatest(roles.allocation, roles.time, count, run.trace.start)
    last_seen = np.maximum(last_seen, run.usage.last_time)

    has_census = Evidence.CENSUS in run.trace.evidence
    is_guessed = is_silent & ((allocations.origin != Origin.COUNTED) | (not has_census))
    # A batch that a census did not find came later, from a thread that the profiler cannot see.
    is_late = is_guessed & labels.of(Category.INPUT) & has_census
    vacated, reused, host = _neighbours(allocations, is_silent, first_seen, last_seen)
    is_late |= is_guessed & vacated
    start = np.where(is_late & run.lives.is_old, first_seen, allocations.start)

    end = np.minimum(_cleared(run, labels, pairs, last_seen), _replaced_buckets(run, last_seen))
    end = np.where(is_guessed & run.lives.on_cpu, end, NEVER)
    is_foreign = is_silent & (is_late | ~run.lives.is_old)
    end = np.minimum(end, _succeeded(run, is_foreign, start, last_seen))
    end = np.where(reused >= allocations.end, end, np.where(end < reused, end, last_seen + 1))
    ended = (
        is_silent & (end < allocations.end) & (last_seen < allocations.end.clip(max=run.trace.end))
    )
    allocations = allocations.replace(start=start, end=np.where(ended, end, allocations.end))
    return _without_aliases(
        run, labels, allocations, np.where(is_guessed, host, NONE)
    ), ended | released


def _without_aliases(
    run: Structure, labels: Labels, allocations: Allocations, host: Ints
) -> Allocations:
    """`host` is the reported allocation that each lies in. It keeps all but a model's state."""
    is_state = labels.of(Category.PARAMETER, Category.BUFFER, Category.OPTIMIZER_STATE)
    is_carved = is_state & ~pick(is_state, host, True)
    allocations = allocations.replace(
        bytes=np.where((host >= 0) & ~is_carved, 0, allocations.bytes)
    )
    is_wrapper = (allocations.origin != Origin.REPORTED) & run.lives.on_cpu
    allocations = overlaps.once(allocations, is_wrapper, is_state | (run.usage.first_use >= 0))
    return overlaps.carved(allocations, np.where(is_carved, host, NONE))


def _released_by_workers(run: Structure, labels: Labels) -> Mask:
    """A collective's worker thread may be the last to hold a staging buffer, and then the CPU
    profiler misses the free. FSDP keeps none of them past the end of backward."""
    allocations, updates = run.trace.allocations, run.phases.updates
    is_collective = ops_named(run.trace, COLLECTIVES)
    # gloo also makes copies of its own, inside the collective.
    inside = covered(
        run.trace.ops.start[is_collective], run.trace.ops.end[is_collective], allocations.start
    )
    staged = labels.of(Category.COMMUNICATION) & run.lives.on_cpu
    staged &= run.usage.used_by(is_collective) | inside
    next_update = np.append(updates.start, NEVER)[np.searchsorted(updates.start, allocations.start)]
    found: Mask = (
        staged
        & made_by_fsdp(run)
        & (run.usage.last_time < next_update)
        & (allocations.end > next_update)
    )
    return found


def _neighbours(
    allocations: Allocations, is_silent: Mask, first_seen: Ints, last_seen: Ints
) -> tuple[Mask, Ints, Ints]:
    """Two live allocations never overlap. So for each silent one: whether another was freed there
    before it was seen, when another came afterwards, and the live one that it lies in."""
    silent, reported = (
        np.flatnonzero(is_silent),
        np.flatnonzero(allocations.origin == Origin.REPORTED),
    )
    silent = silent[np.argsort(allocations.address[silent], kind="stable")]
    stop = allocations.address + allocations.bytes
    reach = np.maximum.accumulate(stop[silent])
    other, at = expand(
        np.searchsorted(reach, allocations.address[reported], "right"),
        np.searchsorted(allocations.address[silent], stop[reported]),
    )
    own, other = silent[at], reported[other]
    overlap = (stop[own] > allocations.address[other]) & (
        allocations.device[own] == allocations.device[other]
    )
    own, other, count = own[overlap], other[overlap], len(allocations)
    before, after = (
        allocations.end[other] <= first_seen[own],
        allocations.start[other] > last_seen[own],
    )
    inside = ~before & ~after & (allocations.address[other] <= allocations.address[own])
    reused = least(own[after], allocations.start[other[after]], count, NEVER)
    return marked(own[before], count), reused, greatest(own[inside], other[inside], count)


def _cleared(run: Structure, labels: Labels, pairs: Pairs, last_seen: Ints) -> Ints:
    """An old gradient goes at the last zero_grad ahead of the pass that makes its successor."""
    is_gradient = labels.of(Category.GRADIENT)
    old = pairs.take((is_gradient & run.lives.is_old)[pairs.other])
    new = pairs.take((is_gradient & ~run.lives.is_old)[pairs.other])
    one, two = join(old.parameter, new.parameter)
    earlier, made = (
        old.other[one],
        pick(run.phases.stretches.start, run.lives.stretch[new.other[two]], NEVER),
    )
    follows = made > last_seen[earlier]
    replaced = least(earlier[follows], made[follows], len(run.trace.allocations), NEVER)
    clears = np.sort(scopes_named(run.trace, ZERO_GRAD).end)
    last_clear = pick(clears, np.searchsorted(clears, replaced) - 1, BEFORE)
    next_clear = np.append(clears, NEVER)[np.searchsorted(clears, last_seen, "right")]
    end = np.where(last_clear > last_seen, last_clear, replaced)
    return np.where(
        is_gradient & run.lives.is_old, np.where(replaced < NEVER, end, next_clear), NEVER
    )


def _replaced_buckets(run: Structure, last_seen: Ints) -> Ints:
    """DDP drops its first buckets just before it makes the ones that stay."""
    rebuilt = np.sort(run.trace.allocations.start[made_as_bucket(run) & ~run.lives.is_old])
    reduces = ops_named(run.trace, ALL_REDUCE)
    is_bucket = run.lives.is_old & run.usage.used_by(reduces & (run.autograd.node >= 0))
    return np.where(
        is_bucket, np.append(rebuilt, NEVER)[np.searchsorted(rebuilt, last_seen)], NEVER
    )


def _succeeded(run: Structure, is_foreign: Mask, start: Ints, last_seen: Ints) -> Ints:
    """A batch in foreign memory goes when the next one from the same line arrives, once that is
    past its own last use."""
    rows = np.flatnonzero(is_foreign)
    use = run.usage.first_use[rows]
    line = pick(run.trace.ops.frame, pick(run.trace.uses.op, use))
    kind, _ = group_ids(line, pick(run.trace.uses.dtype, use), pick(run.trace.uses.position, use))
    order = np.lexsort((start[rows], kind))
    rows, has_next = rows[order], ~run_starts(kind[order])[1:]
    end = np.full(len(run.trace.allocations), NEVER)
    earlier, later = rows[:-1][has_next], rows[1:][has_next]
    end[earlier] = np.maximum(start[later], last_seen[earlier] + 1)
    return end
