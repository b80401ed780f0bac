"""Memory that only a reference cycle holds. It is a `leak` if every step leaves some, and otherwise
`held`."""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import phrases
from memprof.analyses.findings.context import Finding, FindingContext, Release
from memprof.analyses.findings.holders import (
    HolderPath,
    holds_with_fallback,
    is_held_as,
    last_seen_alive,
    main_holder,
)
from memprof.analyses.growth import iterations_outlived
from memprof.analyses.idle import MODEL_STATE, is_unused
from memprof.trace import NONE, HoldKind, Ints, Mask, pick
from memprof.trace.columns import group_ids
from memprof.units import format_size

_MIN_ITERATIONS = 2  # a single cycle may come from an import, or from setup


def find_leaked(context: FindingContext, unexplained: Mask) -> Iterator[Finding]:
    """Yields the cycles that several iterations leave. The garbage collector may run at any time,
    so their tensors need not accumulate during the recording."""
    rows, holds = context.rows, context.trace.holds
    in_cycle = unexplained & is_held_as(context, rows.hold, HoldKind.CYCLE)
    hold = holds_with_fallback(context, in_cycle & (pick(holds.expression, rows.hold) >= 0))
    name = pick(holds.variable, hold)
    chosen, dropped = np.flatnonzero(in_cycle), last_seen_alive(context)
    group, first = group_ids(name[chosen], np.where(name == NONE, rows.source, NONE)[chosen])
    for own in (chosen[group == each] for each in range(len(first))):
        made = rows.take(own[rows.maker[own] >= 0])
        iterations = len(np.unique(context.iteration_of(dropped[made.id])))
        if iterations >= _MIN_ITERATIONS and (holder := main_holder(context, own, hold)):
            outlives_iteration = np.isin(context.site, context.site[own[rows.maker[own] >= 0]])
            outlives_iteration &= unexplained & (
                iterations_outlived(rows, context.iteration_ends) > 0
            )
            members = np.union1d(own, np.flatnonzero(outlives_iteration))
            yield _cycle_leak(context, members, max(int(made.bytes.sum()) // iterations, 1), holder)


def _cycle_leak(
    context: FindingContext, rows: Ints, bytes_per_step: int, holder: HolderPath
) -> Finding:
    shown, holds = context.representative(rows), context.trace.holds
    message = (
        f"Each step leaves {format_size(bytes_per_step)} that only a reference cycle holds, until "
        f"the garbage collector runs: {phrases.origin(context, shown)}."
    )
    cycle = "An object that held it refers to itself"
    earlier_names = holds.name[np.isin(holds.allocation, rows) & holds.is_user_reference()]
    if holder.detail:
        cycle = f"`{holder.detail}` leads back to {holder.variable}"
    elif len(earlier_names):
        cycle = (
            f"It was last seen as {context.strings.text(earlier_names[-1])}, which is in a cycle"
        )
    # A weak reference is not advised: the reference may be all that keeps a needed tensor alive.
    fix = f"{cycle}. Clear that reference after its last use, or call `gc.collect()` in each step."
    if "the graph behind" in (holder.detail or ""):
        fix += " In a custom function, keep tensors with `ctx.save_for_backward`."
    size, release = context.peak_of(rows)[0], Release(rows, last_seen_alive(context)[rows] + 1)
    return Finding(
        rows,
        size,
        phrases.source(context, shown),
        holder.name,
        message,
        fix,
        release=release,
        leaked_per_step=bytes_per_step,
    )


def find_at_peak(context: FindingContext, unexplained: Mask) -> Iterator[Finding]:
    """Yields the cycles that were already garbage at a holder search before the peak. Those
    searches skip model and optimizer state, which therefore counts only if it is unused."""
    rows, searches, time = context.rows, context.trace.holds.time, context.peak.time_ns
    is_garbage = is_held_as(context, rows.hold, HoldKind.CYCLE) & unexplained & context.at_peak
    is_garbage &= last_seen_alive(context) < searches[searches <= time].max(initial=time)
    is_garbage &= is_unused(context.table, rows) | ~context.labelled(*MODEL_STATE)
    for own in context.groups(is_garbage, pick(context.trace.holds.variable, rows.hold)):
        yield from _garbage_finding(context, own)


def _garbage_finding(context: FindingContext, own: Ints) -> Iterator[Finding]:
    if holder := main_holder(context, own):
        shown, size = context.representative(own), context.size(own)
        message = f"Only a reference cycle holds {phrases.describe_group(context, own, shown)}."
        loop = f", or break the cycle at `{holder.detail}`" if holder.detail else ""
        fix = f"Call `gc.collect()` after dropping it{loop}."
        release = Release(own, last_seen_alive(context)[own] + 1)
        yield Finding(
            own, size, phrases.source(context, shown), holder.name, message, fix, release=release
        )
