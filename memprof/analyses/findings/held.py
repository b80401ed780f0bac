"""Memory that is alive at the peak, although it is past its last use or is never used."""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import cycles, deletion, phrases, unused
from memprof.analyses.findings.context import Finding, FindingContext, Release
from memprof.analyses.findings.holders import (
    holder_keys,
    holds_with_fallback,
    is_held_by_user,
    main_holder,
)
from memprof.analyses.findings.kind import FindingKind
from memprof.analyses.idle import is_idle
from memprof.trace import NEVER, Category, Evidence, Ints, Mask
from memprof.trace.columns import mask_of


def find(context: FindingContext, unexplained: Mask) -> Iterator[Finding]:
    rows, time = context.rows, context.peak.time_ns
    hold = holds_with_fallback(context, rows.hold >= 0)
    idle = unexplained & is_idle(context.table, rows, time) & ~context.labelled(Category.GRADIENT)
    # A never-freed allocation that no operator or holder search saw is a library's workspace.
    is_seen = (rows.last_user >= 0) | (rows.hold >= 0) | ~context.run.lifetimes.is_never_freed
    idle &= is_seen & ~_may_be_used_later(context)
    if context.trace.has(Evidence.HOLDERS):
        groups = context.groups(idle & is_held_by_user(context, hold), holder_keys(context, hold))
    else:
        is_result = context.outlives_its_pass & (rows.maker >= 0)
        groups = context.groups(idle & is_result, rows.frame, rows.op)
    for own in groups:
        yield from _idle_finding(context, own, hold)
    yield from cycles.find_at_peak(context, unexplained)
    yield from unused.find(context, unexplained & ~idle)


def _may_be_used_later(context: FindingContext) -> Mask:
    """Marks allocations whose counterpart in another step was used after the following step began,
    as a saved best checkpoint is."""
    rows, site, starts = context.rows, context.site, context.passes.start
    iteration_end = np.append(context.iteration_ends, NEVER)[context.iteration_of(rows.start)]
    is_carried = rows.last_use > np.append(starts, NEVER)[starts.searchsorted(iteration_end)]
    return mask_of(site[is_carried & (rows.maker >= 0)], len(site))[site]


def _idle_finding(context: FindingContext, own: Ints, hold: Ints) -> Iterator[Finding]:
    rows, holder = context.rows, main_holder(context, own, hold)
    shown = context.representative(own)
    advice = deletion.advice(context, own, hold, holder)
    if advice is None:
        return
    # The fix applies to the same allocations in every step.
    alike = np.flatnonzero(np.isin(context.site, context.site[own]))
    alike = np.union1d(own, alike[(rows.freeing_node[alike] < 0) & (rows.frame[alike] >= 0)])
    if holder:
        alike = alike[np.isin(holder_keys(context, hold[alike]), holder_keys(context, hold[own]))]
    release = Release(alike, context.last_needed_at[alike] + 1)
    message = (
        f"{holder.subject if holder else 'Something'} holds "
        f"{phrases.describe_group(context, own, shown)} at the peak, never used again."
    )
    size, effect = context.size(own), phrases.effect(context.peak_reduction(release))
    yield Finding(
        own,
        size,
        phrases.source(context, shown),
        holder and holder.name,
        message,
        advice,
        effect,
        release,
    )


KIND = FindingKind("held", find)
