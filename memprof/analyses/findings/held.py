"""Memory that is held at the peak, past its last use or without ever being used."""

import re
from collections.abc import Iterator
from itertools import takewhile

import numpy as np

from memprof.analyses.findings import deletion, words
from memprof.analyses.findings.holding import (
    Holder,
    goes_via,
    has_grip,
    holder_keys,
    holder_of,
    is_in_users_hands,
    last_seen_alive,
    with_siblings,
    without_items,
)
from memprof.analyses.findings.scene import Finding, Scene
from memprof.analyses.idle import is_idle, is_unused
from memprof.trace import Category, Evidence, Grip, Ints, Mask, Via, pick
from memprof.trace.columns import group_ids, marked

_STATE = (Category.PARAMETER, Category.BUFFER, Category.GRADIENT, Category.OPTIMIZER_STATE)
_STEP = re.compile(r"\.?\w+|\[[^]]*\]")  # of an expression


def find(scene: Scene, free: Mask) -> Iterator[Finding]:
    rows, time = scene.rows, scene.peak.time_ns
    hold = with_siblings(scene, rows.hold >= 0)
    idle = free & is_idle(scene.ledger, rows, time) & ~scene.labelled(Category.GRADIENT)
    # What no operator and no search ever saw, and never goes, is a library's workspace.
    is_seen = (rows.last_user >= 0) | (rows.hold >= 0) | ~scene.run.lives.is_open
    idle &= is_seen & ~_may_be_used_later(scene)
    if Evidence.HOLDERS not in scene.trace.evidence:
        for own in scene.groups(
            idle & scene.outlives_its_pass & (rows.maker >= 0), rows.frame, rows.op
        ):
            yield from _used_up(scene, own, hold)
        return
    is_garbage = has_grip(scene, rows.hold, Grip.CYCLE) & free & scene.at_peak
    searches = scene.trace.holds.time
    is_garbage &= last_seen_alive(scene) < searches[searches <= time].max(initial=time)
    is_garbage &= is_unused(scene.ledger, rows) | ~scene.labelled(*_STATE)
    for own in scene.groups(is_garbage, pick(scene.trace.holds.variable, rows.hold)):
        yield from _garbage(scene, own)
    unused = free & scene.at_peak & is_unused(scene.ledger, rows) & ~idle
    is_held = is_in_users_hands(scene, hold)
    for own in scene.groups(idle & is_held, holder_keys(scene, hold)):
        yield from _used_up(scene, own, hold)
    is_held |= has_grip(scene, hold, Grip.GRAPH) & (pick(scene.trace.holds.is_users, hold) > 0)
    yield from _never_used(scene, unused & is_held & ~goes_via(scene, hold, Via.DATASET))


def _may_be_used_later(scene: Scene) -> Mask:
    """Its like from another step was used in a later one, as the best checkpoint so far is."""
    rows, site = scene.rows, scene.site
    is_carried = scene.turn_of(rows.start) < scene.turn_of(rows.last_use)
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
    drop = scene.drop(alike, np.maximum(rows.last_use, rows.start)[alike] + 1)
    message = (
        f"{holder.subject if holder else 'Something'} holds {words.several(scene, own, shown)} "
        "at the peak, never used again."
    )
    size, fix = int(rows.bytes[own].sum()), f"{advice} {words.effect(drop)}"
    yield Finding(own, size, words.source(scene, shown), holder and holder.name, message, fix)


def _never_used(scene: Scene, unused: Mask) -> Iterator[Finding]:
    """A container that is partly in use is a dataset, and a model's unused layers are its own."""
    rows, holds = scene.rows, scene.trace.holds
    key = holder_keys(scene, rows.hold)
    name, _ = group_ids(pick(holds.variable, rows.hold), pick(holds.function, rows.hold))
    in_use = (rows.hold >= 0) & scene.run.lives.is_open & ~is_unused(scene.ledger, rows)
    is_partly_used = np.isin(name, name[in_use])
    is_state = scene.labelled(Category.PARAMETER, Category.BUFFER, Category.GRADIENT)
    is_update = scene.labelled(Category.OPTIMIZER_STATE, Category.GRADIENT)
    unused = unused & ~np.isin(key, key[in_use]) & ~(is_state & is_partly_used)
    unused &= ~(is_update & scene.trains & ~_is_of_unused_weight(scene, unused))
    for own in scene.groups(unused, name, np.where(is_partly_used, key, 0)):
        if holder := holder_of(scene, own):
            yield _unused(scene, own, holder, bool(is_partly_used[own[0]]))


def _is_of_unused_weight(scene: Scene, unused: Mask) -> Mask:
    pairs = scene.ledger.pairs
    return marked(pairs.other[unused[pairs.parameter]], len(unused))


def _unused(scene: Scene, own: Ints, holder: Holder, is_partly_used: bool) -> Finding:
    rows, shown = scene.rows, scene.largest(own)
    spelled = scene.strings.decode(np.unique(scene.trace.holds.expression[rows.hold[own]]))
    agreed = takewhile(
        lambda steps: len(set(steps)) == 1, zip(*map(_STEP.findall, spelled), strict=False)
    )
    shared = without_items("".join(steps[0] for steps in agreed))
    if holder.name.startswith(holder.expression):
        holder = holder._replace(name=shared + holder.place, expression=shared)
    target = shared if is_partly_used else holder.variable
    fix = deletion.other_than_del(holder) or (
        f"`del {target}`{holder.place} once it has served, if nothing later needs it."
    )
    drop = scene.drop(own, np.maximum(rows.last_use, rows.start)[own])
    message = (
        f"{holder.subject} holds {words.several(scene, own, shown)}, unused by any recorded pass."
    )
    size, fix = int(rows.bytes[own].sum()), f"{fix} {words.effect(drop)}"
    return Finding(own, size, words.source(scene, shown), holder.name, message, fix)


def _garbage(scene: Scene, own: Ints) -> Iterator[Finding]:
    if holder := holder_of(scene, own):
        shown, size = scene.largest(own), int(scene.rows.bytes[own].sum())
        message = f"Only a reference cycle holds {words.several(scene, own, shown)}."
        loop = f", or break the cycle at `{holder.detail}`" if holder.detail else ""
        fix = f"Call `gc.collect()` after dropping it{loop}. {words.bound(scene, own, size)}"
        yield Finding(own, size, words.source(scene, shown), holder.name, message, fix)
