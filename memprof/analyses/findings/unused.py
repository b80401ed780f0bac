"""Memory that a variable holds and no recorded pass uses, such as a loaded checkpoint."""

import re
from collections.abc import Iterator
from itertools import takewhile

import numpy as np

from memprof.analyses.findings import deletion, phrases
from memprof.analyses.findings.context import Finding, FindingContext, Release
from memprof.analyses.findings.holders import (
    Holder,
    holder_keys,
    is_held_as,
    is_held_via,
    main_holder,
    without_item_suffix,
)
from memprof.analyses.idle import is_unused
from memprof.trace import Category, HeldThrough, HoldKind, Ints, Mask, pick
from memprof.trace.columns import group_ids, mask_of

_EXPRESSION_PART = re.compile(r"\.?\w+|\[[^]]*\]")


def find(context: FindingContext, unexplained: Mask) -> Iterator[Finding]:
    """Skips a container that is partly in use, which is probably a dataset, and the unused layers
    of a model that is in use."""
    rows, holds = context.rows, context.trace.holds
    unused = unexplained & context.at_peak & is_unused(context.table, rows)
    unused &= (pick(holds.is_users, rows.hold) > 0) & ~is_held_as(
        context, rows.hold, HoldKind.CYCLE
    )
    unused &= ~is_held_via(context, rows.hold, HeldThrough.DATASET)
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
        if holder := main_holder(context, own):
            yield _unused_finding(context, own, holder, bool(is_partly_used[own[0]]))


def _is_of_unused_weight(context: FindingContext, unused: Mask) -> Mask:
    pairs = context.table.pairs
    return mask_of(pairs.other[unused[pairs.parameter]], len(unused))


def _unused_finding(
    context: FindingContext, own: Ints, holder: Holder, is_partly_used: bool
) -> Finding:
    rows, shown = context.rows, context.representative(own)
    expressions = context.strings.decode(np.unique(context.trace.holds.expression[rows.hold[own]]))
    common_parts = takewhile(
        lambda parts: len(set(parts)) == 1,
        zip(*map(_EXPRESSION_PART.findall, expressions), strict=False),
    )
    shared = without_item_suffix("".join(parts[0] for parts in common_parts))
    if holder.name.startswith(holder.expression):
        holder = holder._replace(name=shared + holder.place, expression=shared)
    target = shared if is_partly_used else holder.variable
    fix = deletion.special_release_advice(holder) or (
        f"`del {target}`{holder.place} after its last use, if nothing later needs it."
    )
    release = Release(own, context.last_needed_at[own])
    message = (
        f"{holder.subject} holds {phrases.describe_group(context, own, shown)}, "
        "unused by any recorded pass."
    )
    size, effect = context.size(own), phrases.effect(context.peak_reduction(release))
    if context.labelled(Category.PARAMETER)[own].any():  # the search finds one path per module
        fix += " Do the same for any model that wraps it."
        effect = phrases.saving_bound(context, own, size)
    return Finding(
        own, size, phrases.source(context, shown), holder.name, message, fix, effect, release
    )
