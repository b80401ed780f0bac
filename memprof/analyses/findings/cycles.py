"""Memory that only a reference cycle holds: a leak if every step leaves some, and else held."""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import words
from memprof.analyses.findings.context import Finding, FindingContext, Release
from memprof.analyses.findings.holding import (
    Holder,
    has_grip,
    holder_of,
    last_seen_alive,
    with_siblings,
)
from memprof.analyses.idle import is_unused
from memprof.analyses.leaks import turns_outlived
from memprof.trace import NONE, Category, Grip, Ints, Mask, pick
from memprof.trace.columns import group_ids
from memprof.units import format_size

_FEWEST_CYCLES = 2  # one may come of an import, or of setting up
_STATE = (Category.PARAMETER, Category.BUFFER, Category.GRADIENT, Category.OPTIMIZER_STATE)


def in_every_step(context: FindingContext, free: Mask) -> Iterator[Finding]:
    """The collector may come at any time, so they need not pile up while anyone is looking."""
    rows, holds = context.rows, context.trace.holds
    in_cycle = free & has_grip(context, rows.hold, Grip.CYCLE)
    hold = with_siblings(context, in_cycle & (pick(holds.expression, rows.hold) >= 0))
    name = pick(holds.variable, hold)
    chosen, dropped = np.flatnonzero(in_cycle), last_seen_alive(context)
    group, first = group_ids(name[chosen], np.where(name == NONE, rows.source, NONE)[chosen])
    for own in (chosen[group == each] for each in range(len(first))):
        made = rows.take(own[rows.maker[own] >= 0])
        turns = len(np.unique(context.turn_of(dropped[made.id])))
        if turns >= _FEWEST_CYCLES and (holder := holder_of(context, own, hold)):
            lingers = np.isin(context.site, context.site[own[rows.maker[own] >= 0]])
            lingers &= free & (turns_outlived(rows, context.turn_ends) > 0)
            members = np.union1d(own, np.flatnonzero(lingers))
            yield _in_a_cycle(context, members, int(made.bytes.sum()) // turns, holder)


def _in_a_cycle(context: FindingContext, rows: Ints, gain: int, holder: Holder) -> Finding:
    shown, holds = context.largest(rows), context.trace.holds
    message = (
        f"Each step leaves {format_size(gain)} that only a reference cycle holds, until the "
        f"garbage collector comes: {words.origin(context, shown)}."
    )
    cycle = "An object that held it refers to itself"
    earlier = holds.name[np.isin(holds.allocation, rows) & holds.in_users_hands()]
    if holder.detail:
        cycle = f"`{holder.detail}` leads back to {holder.variable}"
    elif len(earlier):
        cycle = f"It was last seen as {context.strings.text(earlier[-1])}, which is in a cycle"
    fix = f"{cycle}. Use a weak reference, or clear it after use. Or call `gc.collect()`."
    size, release = context.highest(rows)[0], Release(rows, last_seen_alive(context)[rows] + 1)
    return Finding(
        rows, size, words.source(context, shown), holder.name, message, fix, release=release
    )


def at_the_peak(context: FindingContext, free: Mask) -> Iterator[Finding]:
    """It must have been garbage at a search before the peak. Those do not look at weights."""
    rows, searches, time = context.rows, context.trace.holds.time, context.peak.time_ns
    is_garbage = has_grip(context, rows.hold, Grip.CYCLE) & free & context.at_peak
    is_garbage &= last_seen_alive(context) < searches[searches <= time].max(initial=time)
    is_garbage &= is_unused(context.table, rows) | ~context.labelled(*_STATE)
    for own in context.groups(is_garbage, pick(context.trace.holds.variable, rows.hold)):
        yield from _garbage(context, own)


def _garbage(context: FindingContext, own: Ints) -> Iterator[Finding]:
    if holder := holder_of(context, own):
        shown, size = context.largest(own), context.size(own)
        message = f"Only a reference cycle holds {words.several(context, own, shown)}."
        loop = f", or break the cycle at `{holder.detail}`" if holder.detail else ""
        fix = f"Call `gc.collect()` after dropping it{loop}."
        effect = words.bound(context, own, size)
        release = Release(own, last_seen_alive(context)[own] + 1)
        yield Finding(
            own, size, words.source(context, shown), holder.name, message, fix, effect, release
        )
