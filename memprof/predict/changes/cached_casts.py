"""Turns on autocast's cache, so that each weight is cast once for all its uses."""

from dataclasses import replace

import numpy as np

from memprof.analyses.findings.context import FindingContext, Release
from memprof.analyses.findings.recast import cached_casts
from memprof.graph.matching import ops_named
from memprof.predict.changes.release import release
from memprof.predict.step import HeldBy, Step
from memprof.semantics.operators import CASTS
from memprof.trace import Ints, pick
from memprof.trace.columns import group_ids, join, rank_in_group, scatter_max


def cache_casts(step: Step, fix: Release, device: int) -> Step:
    """`fix` removes the repeated casts of forward on that device."""
    return _with_cache(step, fix, *_gradient_casts(step.facts.context_on(device)))


def _gradient_casts(context: FindingContext) -> tuple[Ints, Ints]:
    """Returns the rows in which backward casts each use's gradient back to its weight's dtype, in
    time order. Those of one weight and one backward pass form a group."""
    rows, run = context.rows, context.run
    uses = context.trace.uses
    weights = cached_casts(context)[1]
    uses = uses.take(np.isin(uses.allocation, weights[rows.bytes[weights] > 0]))
    is_cast = ops_named(context.trace, CASTS) & (run.autograd.node >= 0)
    made = np.flatnonzero(pick(is_cast, rows.maker, False))
    made = made[np.argsort(rows.start[made], kind="stable")]
    at, use = join(run.autograd.forward[rows.maker[made]], uses.op)
    is_weights = rows.bytes[made[at]] == rows.bytes[uses.allocation[use]]
    casts, weight = made[at][is_weights], uses.allocation[use][is_weights]
    return casts, group_ids(weight, run.phases.span_of_op[rows.maker[casts]])[0]


def _with_cache(step: Step, fix: Release, casts: Ints, group: Ints) -> Step:
    """Backward then sums each weight's gradients at half the size, and casts only the sum. Its
    first addition makes a new tensor."""
    rows, rank = step.facts.table.rows, rank_in_group(group)
    first, later = casts[rank == 0], casts[rank > 0]
    last = casts[scatter_max(group, np.arange(len(casts)), len(casts))[group[rank == 0]]]
    kept = np.where(rank[rank > 0] == 1, rows.bytes[later] // 2, 0)
    step = release(release(step, fix), Release(later, rows.start[later], kept, is_replaced=True))
    sums = step.tensors.take(first)
    step, ids = step.with_tensors(sums.replace(bytes=sums.bytes // 2), "a sum of gradients", first)
    step = step.with_holds(ids, HeldBy.PROGRAM, rows.start[last] + 1)
    start = step.tensors.start.copy()
    start[first] = rows.start[last]
    return replace(step, tensors=step.tensors.replace(start=start))
