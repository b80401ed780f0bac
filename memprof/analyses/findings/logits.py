"""Logits and their loss, when they take a large share of the peak."""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import chains, phrases
from memprof.analyses.findings.context import Finding, FindingContext
from memprof.analyses.findings.kind import FindingKind, Replay
from memprof.semantics.operators import LOGIT_LOSSES
from memprof.trace import Category, Mask

_PEAK_DIVISOR = 3  # a third of the peak
_MIN_WIDENING = 2


def find(context: FindingContext, _: Mask) -> Iterator[Finding]:
    """From the output layer to the loss and back, each operator allocates another tensor of the
    logits' size."""
    rows, is_part, heads = context.rows, np.zeros(len(context.rows), bool), []
    for loss in chains.ops_in_peak_iteration(context, LOGIT_LOSSES):
        loss_input = chains.first_input(context, loss)
        if loss_input is None or not (elements := int(context.elements[loss_input])):
            continue
        is_followed, stops = context.elements >= elements, context.reads_weight
        before = chains.upstream(context, loss, is_followed, stops)
        own = [op for op in before if chains.widens(context, op, elements, _MIN_WIDENING)]
        if own:
            ops = [loss, *before, *chains.downstream(context, loss, is_followed, stops)]
            readers = np.flatnonzero(
                context.run.flow.readers_of(chains.made_by(context, ops, []) & is_followed)
            )
            backward_of = [op for op in [*ops, *readers.tolist()] if not stops[op]]
            is_part |= chains.made_by(context, ops, backward_of) & (rows.bytes >= 2 * elements)
            heads += own
    members = np.flatnonzero(is_part & context.at_peak & ~context.labelled(Category.GRADIENT))
    size = context.size(members)
    if size * _PEAK_DIVISOR < context.peak.bytes or not len(members):
        return
    is_logits = np.isin(rows.maker, heads) & is_part
    is_earlier = is_logits & (rows.start <= context.peak.time_ns)  # an evaluation may follow
    shown = context.representative(np.flatnonzero(is_earlier if is_earlier.any() else is_logits))
    message = (
        f"The logits and their loss take {size / context.peak.bytes:.0%} of the peak: "
        f"{phrases.describe_group(context, members, shown)}."
    )
    fix = "Run the head and the loss on a chunk of rows at a time"
    recomputed = np.array(heads)[context.run.nested.recomputes[heads]]
    is_chunked = len(np.unique(context.run.autograd.node[recomputed])) > 1
    if is_chunked:
        fix = (
            "They are already computed in chunks. Use more chunks, or a fused linear cross-entropy"
        )
    elif context.trains:
        fix += ", each under `checkpoint`, or use a fused linear cross-entropy"
    source = phrases.source(context, shown)
    yield Finding(members, size, source, None, message, f"{fix}.", is_described=is_chunked)


KIND = FindingKind(
    "logits", find, replay=Replay.CHUNKED_LOSS, unpredicted=("a chunked or fused loss", "logits")
)
