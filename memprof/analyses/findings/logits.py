"""Logits and their loss, making much of the peak."""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import chains, words
from memprof.analyses.findings.context import Finding, FindingContext
from memprof.semantics.operators import OVER_CLASSES
from memprof.trace import Category, Mask

_MUCH = 3  # a third of the peak
_WIDENS = 2


def find(context: FindingContext, _: Mask) -> Iterator[Finding]:
    """From the head to the loss and back, each operator makes another tensor of that size."""
    rows, is_part, heads = context.rows, np.zeros(len(context.rows), bool), []
    for loss in chains.around_the_peak(context, OVER_CLASSES):
        given = chains.first_input(context, loss)
        if given is None or not (elements := int(context.elements[given])):
            continue
        carries, stops = context.elements >= elements, context.reads_weight
        before = chains.earlier(context, loss, carries, stops)
        own = [op for op in before if chains.widens(context, op, elements, _WIDENS)]
        if own:
            ops = [loss, *before, *chains.later(context, loss, carries, stops)]
            readers = np.flatnonzero(
                context.run.flow.readers_of(chains.made_by(context, ops, []) & carries)
            )
            undone = [op for op in [*ops, *readers.tolist()] if not stops[op]]
            is_part |= chains.made_by(context, ops, undone) & (rows.bytes >= 2 * elements)
            heads += own
    members = np.flatnonzero(is_part & context.at_peak & ~context.labelled(Category.GRADIENT))
    size = context.size(members)
    if size * _MUCH < context.peak.bytes or not len(members):
        return
    shown = context.largest(np.flatnonzero(np.isin(rows.maker, heads) & is_part))
    message = (
        f"The logits and their loss make {size / context.peak.bytes:.0%} of the peak: "
        f"{words.several(context, members, shown)}."
    )
    fix = (
        "Run the head and the loss on a chunk of rows at a time, each under `checkpoint`, or use "
        "a fused linear cross-entropy."
    )
    effect = words.bound(context, members, size)
    yield Finding(members, size, words.source(context, shown), None, message, fix, effect)
