"""Held memory that no recorded pass uses at all, such as a loaded checkpoint."""

import re
from collections.abc import Iterator
from itertools import takewhile

import numpy as np

from memprof.analyses.findings import deletion, words
from memprof.analyses.findings.context import Finding, FindingContext, Release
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
from memprof.trace.columns import group_ids, mask_of

_STEP = re.compile(r"\.?\w+|\[[^]]*\]")  # of an expression


def find(context: FindingContext, free: Mask) -> Iterator[Finding]:
    """A container that is partly in use is a dataset, and a model's unused layers are its own."""
    rows, holds = context.rows, context.trace.holds
    unused = free & context.at_peak & is_unused(context.table, rows)
    unused &= (pick(holds.is_users, rows.hold) > 0) & ~has_grip(context, rows.hold, Grip.CYCLE)
    unused &= ~goes_via(context, rows.hold, Via.DATASET)
    key = holder_keys(context, rows.hold)
    name, _ = group_ids(pick(holds.variable, rows.hold), pick(holds.function, rows.hold))
    in_use = (
        (rows.hold >= 0) & context.run.lifetimes.is_never_freed & ~is_unused(context.table, rows)
    )
    is_partly_used = np.isin(name, name[in_use])
    is_state = context.labelled(Category.PARAMETER, Category.BUFFER, Category.GRADIENT)
    is_update = context.labelled(Category.OPTIMIZER_STATE, Category.GRADIENT)
    unused = unused & ~np.isin(key, key[in_use]) & ~(is_state & is_partly_used)
    unused &= ~(is_update & context.trains & ~_is_of_unused_weight(context, unused))
    for own in context.groups(unused, name, np.where(is_partly_used, key, 0)):
        if holder := holder_of(context, own):
            yield _unused(context, own, holder, bool(is_partly_used[own[0]]))


def _is_of_unused_weight(context: FindingContext, unused: Mask) -> Mask:
    pairs = context.table.pairs
    return mask_of(pairs.other[unused[pairs.parameter]], len(unused))


def _unused(context: FindingContext, own: Ints, holder: Holder, is_partly_used: bool) -> Finding:
    rows, shown = context.rows, context.largest(own)
    spelled = context.strings.decode(np.unique(context.trace.holds.expression[rows.hold[own]]))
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
    release = Release(own, context.done_at[own])
    message = (
        f"{holder.subject} holds {words.several(context, own, shown)}, unused by any recorded pass."
    )
    size, effect = context.size(own), words.effect(context.drop(release))
    if context.labelled(Category.PARAMETER)[own].any():  # a search finds one way to each module
        fix += " Do the same for any model that wraps it."
        effect = words.bound(context, own, size)
    return Finding(
        own, size, words.source(context, shown), holder.name, message, fix, effect, release
    )
