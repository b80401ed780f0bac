"""When blocks came and went that the allocator did not report.

On the CPU, freeing a block from before the window emits nothing, and NumPy's memory emits
nothing at either end. Left alive for ever, such blocks would be counted with their successors.
"""

import numpy as np

from memprof.categories import overlaps
from memprof.categories.facts import ZERO_GRAD, Facts
from memprof.categories.gradients import fsdp_staging, rebuilt_buckets
from memprof.categories.pairs import Pairs
from memprof.graph.places import scopes_named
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


def settle(facts: Facts, pairs: Pairs) -> tuple[Allocations, Mask]:
    """The allocations with their inferred lifetimes, and which of them ended by inference."""
    blocks, roles, count = facts.blocks, facts.trace.roles, facts.count
    released = _released_by_workers(facts)
    blocks = blocks.replace(end=np.where(released, facts.last_use_time + 1, blocks.end))
    is_silent = (blocks.origin != Origin.REPORTED) & facts.is_open & (blocks.address != -1)
    if not is_silent.any():
        return _without_aliases(facts, blocks, np.full(count, NONE)), released
    first_seen = pick(facts.ops.start, pick(facts.uses.op, facts.first_use), NEVER)
    first_seen = np.minimum(first_seen, least(roles.allocation, roles.time, count, NEVER))
    last_seen = greatest(roles.allocation, roles.time, count, facts.trace.start)
    last_seen = np.maximum(last_seen, facts.last_use_time)

    has_census = Evidence.CENSUS in facts.trace.evidence
    is_guessed = is_silent & ((blocks.origin != Origin.COUNTED) | (not has_census))
    # A batch that a census did not find came later, from a thread that the profiler cannot see.
    is_late = is_guessed & facts.labelled(Category.INPUT) & has_census
    vacated, reused, host = _neighbours(blocks, is_silent, first_seen, last_seen)
    is_late |= is_guessed & vacated
    start = np.where(is_late & facts.is_old, first_seen, blocks.start)

    end = np.minimum(_cleared(facts, pairs, last_seen), _replaced_buckets(facts, last_seen))
    end = np.where(is_guessed & facts.on_cpu, end, NEVER)
    is_foreign = is_silent & (is_late | ~facts.is_old)
    end = np.minimum(end, _succeeded(facts, is_foreign, start, last_seen))
    end = np.where(reused >= blocks.end, end, np.where(end < reused, end, last_seen + 1))
    ended = is_silent & (end < blocks.end) & (last_seen < blocks.end.clip(max=facts.trace.end))
    blocks = blocks.replace(start=start, end=np.where(ended, end, blocks.end))
    return _without_aliases(facts, blocks, np.where(is_guessed, host, NONE)), ended | released


def _without_aliases(facts: Facts, blocks: Allocations, host: Ints) -> Allocations:
    """`host` is the reported block that each lies in. It keeps all but a model's state."""
    is_state = facts.labelled(Category.PARAMETER, Category.BUFFER, Category.OPTIMIZER_STATE)
    is_carved = is_state & ~pick(is_state, host, True)
    blocks = blocks.replace(bytes=np.where((host >= 0) & ~is_carved, 0, blocks.bytes))
    is_wrapper = (blocks.origin != Origin.REPORTED) & facts.on_cpu
    blocks = overlaps.once(blocks, is_wrapper, is_state | (facts.first_use >= 0))
    return overlaps.carved(blocks, np.where(is_carved, host, NONE))


def _released_by_workers(facts: Facts) -> Mask:
    """A collective's worker thread may be the last to hold a staging buffer, and then the CPU
    profiler misses the free. FSDP keeps none of them past the end of backward."""
    blocks, updates = facts.blocks, facts.phases.updates
    is_collective = facts.strings.where(facts.ops.name, lambda name: name.startswith("c10d::"))
    # gloo also makes copies of its own, inside the collective.
    inside = covered(facts.ops.start[is_collective], facts.ops.end[is_collective], blocks.start)
    staged = facts.labelled(Category.COMMUNICATION) & facts.on_cpu
    staged &= facts.used_by(is_collective) | inside
    next_update = np.append(updates.start, NEVER)[np.searchsorted(updates.start, blocks.start)]
    found: Mask = (
        staged
        & fsdp_staging(facts)
        & (facts.last_use_time < next_update)
        & (blocks.end > next_update)
    )
    return found


def _neighbours(
    blocks: Allocations, is_silent: Mask, first_seen: Ints, last_seen: Ints
) -> tuple[Mask, Ints, Ints]:
    """Two live blocks never overlap. So for each silent one: whether another was freed there
    before it was seen, when another came afterwards, and the live one that it lies in."""
    silent, reported = np.flatnonzero(is_silent), np.flatnonzero(blocks.origin == Origin.REPORTED)
    silent = silent[np.argsort(blocks.address[silent], kind="stable")]
    stop = blocks.address + blocks.bytes
    reach = np.maximum.accumulate(stop[silent])
    other, at = expand(
        np.searchsorted(reach, blocks.address[reported], "right"),
        np.searchsorted(blocks.address[silent], stop[reported]),
    )
    block, other = silent[at], reported[other]
    overlap = (stop[block] > blocks.address[other]) & (blocks.device[block] == blocks.device[other])
    block, other, count = block[overlap], other[overlap], len(blocks)
    before, after = blocks.end[other] <= first_seen[block], blocks.start[other] > last_seen[block]
    inside = ~before & ~after & (blocks.address[other] <= blocks.address[block])
    reused = least(block[after], blocks.start[other[after]], count, NEVER)
    return marked(block[before], count), reused, greatest(block[inside], other[inside], count)


def _cleared(facts: Facts, pairs: Pairs, last_seen: Ints) -> Ints:
    """An old gradient goes at the last zero_grad ahead of the pass that makes its successor."""
    is_gradient = facts.labelled(Category.GRADIENT)
    old = pairs.take((is_gradient & facts.is_old)[pairs.other])
    new = pairs.take((is_gradient & ~facts.is_old)[pairs.other])
    one, two = join(old.parameter, new.parameter)
    earlier, made = old.other[one], pick(facts.phases.runs.start, facts.run[new.other[two]], NEVER)
    follows = made > last_seen[earlier]
    replaced = least(earlier[follows], made[follows], facts.count, NEVER)
    clears = np.sort(scopes_named(facts.trace, ZERO_GRAD).end)
    last_clear = pick(clears, np.searchsorted(clears, replaced) - 1, BEFORE)
    next_clear = np.append(clears, NEVER)[np.searchsorted(clears, last_seen, "right")]
    end = np.where(last_clear > last_seen, last_clear, replaced)
    return np.where(is_gradient & facts.is_old, np.where(replaced < NEVER, end, next_clear), NEVER)


def _replaced_buckets(facts: Facts, last_seen: Ints) -> Ints:
    """DDP drops its first buckets just before it makes the ones that stay."""
    rebuilt = np.sort(facts.blocks.start[rebuilt_buckets(facts) & ~facts.is_old])
    reduces = facts.strings.where(facts.ops.name, lambda name: name.startswith("c10d::allreduce"))
    is_bucket = facts.is_old & facts.used_by(reduces & (facts.autograd.node >= 0))
    return np.where(
        is_bucket, np.append(rebuilt, NEVER)[np.searchsorted(rebuilt, last_seen)], NEVER
    )


def _succeeded(facts: Facts, is_foreign: Mask, start: Ints, last_seen: Ints) -> Ints:
    """A batch in foreign memory goes when the next one from the same line arrives, once that is
    past its own last use."""
    rows = np.flatnonzero(is_foreign)
    use = facts.first_use[rows]
    line = pick(facts.ops.frame, pick(facts.uses.op, use))
    kind, _ = group_ids(line, pick(facts.uses.dtype, use), pick(facts.uses.position, use))
    order = np.lexsort((start[rows], kind))
    rows, has_next = rows[order], ~run_starts(kind[order])[1:]
    end = np.full(facts.count, NEVER)
    earlier, later = rows[:-1][has_next], rows[1:][has_next]
    end[earlier] = np.maximum(start[later], last_seen[earlier] + 1)
    return end
