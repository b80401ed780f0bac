"""Autograd graphs that meet only in a sum of losses, and all wait for one backward pass."""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import phrases
from memprof.analyses.findings.context import Finding, FindingContext
from memprof.analyses.findings.kind import FindingKind
from memprof.graph.bulk import connected_components
from memprof.graph.matching import ops_named
from memprof.semantics.autograd import SCALES
from memprof.semantics.operators import LINEAR_COMBINATIONS
from memprof.trace import NONE, Category, Ints, Mask, pick
from memprof.trace.columns import group_ids, mask_of, scatter_add, scatter_max
from memprof.trace.shapes import element_counts

_PEAK_DIVISOR = 3  # a third of the peak


def find(context: FindingContext, unexplained: Mask) -> Iterator[Finding]:
    run, ops = context.run, context.trace.ops
    is_waiting = unexplained & context.at_peak & ~run.lifetimes.is_preexisting
    saves = run.saves.take((run.saves.forward >= 0) & is_waiting[run.saves.allocation])
    saves = saves.take(pick(ops.end, saves.node) >= context.peak.time_ns)
    if not len(saves):
        return
    spans = run.phases.span_of_op
    span = spans[saves.node].min()
    in_graph = mask_of(run.autograd.forward[spans == span], len(ops))
    saves = saves.take(spans[saves.node] == span)
    # Inside one model call, the terms of a loss cannot be taken apart by its caller.
    callers = pick(context.trace.calls.outermost(), ops.call[saves.forward])
    if len(np.unique(callers[callers >= 0])) < 2:
        return
    part = scatter_max(
        saves.allocation, _parts(context, in_graph)[saves.forward], len(context.rows)
    )
    sizes = scatter_add(part, context.rows.bytes, len(ops))
    own = np.flatnonzero((part >= 0) & (part != sizes.argmax()))
    if (size := context.size(own)) * _PEAK_DIVISOR < context.peak.bytes:
        return
    count = np.count_nonzero(sizes * 100 >= sizes.max())
    frame = int(ops.frame[np.flatnonzero(in_graph)[-1]])
    place = f" at {line}" if (line := phrases.line(context, frame)) else ""
    message = (
        f"{count:,} autograd graphs share only the sum of their losses{place}, and all stay alive "
        "until one backward pass."
    )
    fix = (
        "Call `backward()` on each term, with its weight, as soon as it is computed. The "
        "gradients add up to the same, if you zero them before the first."
    )
    yield Finding(own, size, phrases.source_at(context, frame), None, message, fix)


def _parts(context: FindingContext, in_graph: Mask) -> Ints:
    """Numbers the parts that the graph falls into without the operators that add up its loss."""
    flow, uses, count = context.run.flow, context.trace.uses, len(in_graph)
    reads = flow.reads.take(
        pick(in_graph, flow.reads.producer, False) & in_graph[flow.reads.reader]
    )
    # Running statistics pass from one forward pass to the next, and carry no graph.
    reads = reads.take(~context.labelled(Category.BUFFER)[reads.allocation])
    reads = reads.take(group_ids(reads.version, reads.reader)[1])
    producer, reader = reads.producer, reads.reader
    is_linear = ops_named(context.trace, LINEAR_COMBINATIONS)
    is_linear |= ops_named(context.trace, SCALES) & (scatter_add(reader, 1, count) < 2)
    # A reduction of a whole tensor makes one term. One of stacked terms combines them.
    widest = scatter_max(uses.op, element_counts(context.strings, uses.shape), count)
    follows_stack = mask_of(reader[is_linear[producer] & (widest[producer] <= 1)], count)
    is_linear &= (widest <= 1) | follows_stack
    is_term = flow.upstream(in_graph & ~is_linear, in_graph)
    is_kept = is_term[producer] & is_term[reader]
    return np.where(is_term, connected_components(producer[is_kept], reader[is_kept], count), NONE)


KIND = FindingKind("summed_losses", find, unpredicted=("a backward pass for each loss", "graphs"))
