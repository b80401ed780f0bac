"""Memory that is held at the peak, past its last use or without ever being used."""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import cycles, deletion, unused, words
from memprof.analyses.findings.context import Finding, Release, Scene
from memprof.analyses.findings.holding import (
    holder_keys,
    holder_of,
    is_in_users_hands,
    with_siblings,
)
from memprof.analyses.idle import is_idle
from memprof.trace import NEVER, Category, Evidence, Ints, Mask
from memprof.trace.columns import marked


def find(scene: Scene, free: Mask) -> Iterator[Finding]:
    rows, time = scene.rows, scene.peak.time_ns
    hold = with_siblings(scene, rows.hold >= 0)
    idle = free & is_idle(scene.ledger, rows, time) & ~scene.labelled(Category.GRADIENT)
    # What no operator and no search ever saw, and never goes, is a library's workspace.
    is_seen = (rows.last_user >= 0) | (rows.hold >= 0) | ~scene.run.lives.is_open
    idle &= is_seen & ~_may_be_used_later(scene)
    if Evidence.HOLDERS in scene.trace.evidence:
        groups = scene.groups(idle & is_in_users_hands(scene, hold), holder_keys(scene, hold))
    else:
        is_result = scene.outlives_its_pass & (rows.maker >= 0)
        groups = scene.groups(idle & is_result, rows.frame, rows.op)
    for own in groups:
        yield from _used_up(scene, own, hold)
    yield from cycles.at_the_peak(scene, free)
    yield from unused.find(scene, free & ~idle)


def _may_be_used_later(scene: Scene) -> Mask:
    """Its like from another step was used once the next had begun, as a best checkpoint is."""
    rows, site, starts = scene.rows, scene.site, scene.passes.start
    turn_end = np.append(scene.turn_ends, NEVER)[scene.turn_of(rows.start)]
    is_carried = rows.last_use > np.append(starts, NEVER)[starts.searchsorted(turn_end)]
    return marked(site[is_carried & (rows.maker >= 0)], len(site))[site]


def _used_up(scene: Scene, own: Ints, hold: Ints) -> Iterator[Finding]:
    rows, holder = scene.rows, holder_of(scene, own, hold)
    shown = scene.largest(own)
    advice = deletion.advice(scene, own, hold, holder)
    if advice is None:
        return
    # The same change holds in every step.
    alike = np.flatnonzero(np.isin(scene.site, scene.site[own]))
    alike = np.union1d(own, alike[(rows.freeing_node[alike] < 0) & (rows.frame[alike] >= 0)])
    if holder:
        alike = alike[np.isin(holder_keys(scene, hold[alike]), holder_keys(scene, hold[own]))]
    release = Release(alike, scene.done_at[alike] + 1)
    message = (
        f"{holder.subject if holder else 'Something'} holds {words.several(scene, own, shown)} "
        "at the peak, never used again."
    )
    size, effect = scene.size(own), words.effect(scene.drop(release))
    yield Finding(
        own,
        size,
        words.source(scene, shown),
        holder and holder.name,
        message,
        advice,
        effect,
        release,
    )
