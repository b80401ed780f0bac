"""Memory that only a reference cycle holds: a leak if every step leaves some, and else held."""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import words
from memprof.analyses.findings.context import Finding, Release, Scene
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


def in_every_step(scene: Scene, free: Mask) -> Iterator[Finding]:
    """The collector may come at any time, so they need not pile up while anyone is looking."""
    rows, holds = scene.rows, scene.trace.holds
    in_cycle = free & has_grip(scene, rows.hold, Grip.CYCLE)
    hold = with_siblings(scene, in_cycle & (pick(holds.expression, rows.hold) >= 0))
    name = pick(holds.variable, hold)
    chosen, dropped = np.flatnonzero(in_cycle), last_seen_alive(scene)
    group, first = group_ids(name[chosen], np.where(name == NONE, rows.source, NONE)[chosen])
    for own in (chosen[group == each] for each in range(len(first))):
        made = rows.take(own[rows.maker[own] >= 0])
        turns = len(np.unique(scene.turn_of(dropped[made.id])))
        if turns >= _FEWEST_CYCLES and (holder := holder_of(scene, own, hold)):
            lingers = np.isin(scene.site, scene.site[own[rows.maker[own] >= 0]])
            lingers &= free & (turns_outlived(rows, scene.turn_ends) > 0)
            members = np.union1d(own, np.flatnonzero(lingers))
            yield _in_a_cycle(scene, members, int(made.bytes.sum()) // turns, holder)


def _in_a_cycle(scene: Scene, rows: Ints, gain: int, holder: Holder) -> Finding:
    shown, holds = scene.largest(rows), scene.trace.holds
    message = (
        f"Each step leaves {format_size(gain)} that only a reference cycle holds, until the "
        f"garbage collector comes: {words.origin(scene, shown)}."
    )
    cycle = "An object that held it refers to itself"
    earlier = holds.name[np.isin(holds.allocation, rows) & holds.in_users_hands()]
    if holder.detail:
        cycle = f"`{holder.detail}` leads back to {holder.variable}"
    elif len(earlier):
        cycle = f"It was last seen as {scene.strings.text(earlier[-1])}, which is in a cycle"
    fix = f"{cycle}. Use a weak reference, or clear it after use. Or call `gc.collect()`."
    size, release = scene.highest(rows)[0], Release(rows, last_seen_alive(scene)[rows] + 1)
    return Finding(
        rows, size, words.source(scene, shown), holder.name, message, fix, release=release
    )


def at_the_peak(scene: Scene, free: Mask) -> Iterator[Finding]:
    """It must have been garbage at a search before the peak. Those do not look at weights."""
    rows, searches, time = scene.rows, scene.trace.holds.time, scene.peak.time_ns
    is_garbage = has_grip(scene, rows.hold, Grip.CYCLE) & free & scene.at_peak
    is_garbage &= last_seen_alive(scene) < searches[searches <= time].max(initial=time)
    is_garbage &= is_unused(scene.ledger, rows) | ~scene.labelled(*_STATE)
    for own in scene.groups(is_garbage, pick(scene.trace.holds.variable, rows.hold)):
        yield from _garbage(scene, own)


def _garbage(scene: Scene, own: Ints) -> Iterator[Finding]:
    if holder := holder_of(scene, own):
        shown, size = scene.largest(own), scene.size(own)
        message = f"Only a reference cycle holds {words.several(scene, own, shown)}."
        loop = f", or break the cycle at `{holder.detail}`" if holder.detail else ""
        fix = f"Call `gc.collect()` after dropping it{loop}."
        effect = words.bound(scene, own, size)
        release = Release(own, last_seen_alive(scene)[own] + 1)
        yield Finding(
            own, size, words.source(scene, shown), holder.name, message, fix, effect, release
        )
