"""Held memory that no recorded pass uses at all, such as a loaded checkpoint."""

import re
from collections.abc import Iterator
from itertools import takewhile

import numpy as np

from memprof.analyses.findings import deletion, words
from memprof.analyses.findings.context import Finding, Release, Scene
from memprof.analyses.findings.holding import (
    Holder,
    goes_via,
    has_grip,
    holder_keys,
    holder_of,
    without_items,
)
from memprof.analyses.idle import is_unused
from memprof.trace import Category, Grip, Ints, Mask, Via, pick
from memprof.trace.columns import group_ids, marked

_STEP = re.compile(r"\.?\w+|\[[^]]*\]")  # of an expression


def find(scene: Scene, free: Mask) -> Iterator[Finding]:
    """A container that is partly in use is a dataset, and a model's unused layers are its own."""
    rows, holds = scene.rows, scene.trace.holds
    unused = free & scene.at_peak & is_unused(scene.ledger, rows)
    unused &= (pick(holds.is_users, rows.hold) > 0) & ~has_grip(scene, rows.hold, Grip.CYCLE)
    unused &= ~goes_via(scene, rows.hold, Via.DATASET)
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
    release = Release(own, scene.done_at[own])
    message = (
        f"{holder.subject} holds {words.several(scene, own, shown)}, unused by any recorded pass."
    )
    size, effect = scene.size(own), words.effect(scene.drop(release))
    if scene.labelled(Category.PARAMETER)[own].any():  # a search finds one way to each module
        fix += " Do the same for any model that wraps it."
        effect = words.bound(scene, own, size)
    return Finding(
        own, size, words.source(scene, shown), holder.name, message, fix, effect, release
    )
