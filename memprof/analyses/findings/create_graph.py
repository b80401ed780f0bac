"""The graph that a backward pass with `create_graph=True` builds, if nothing differentiates it."""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import phrases
from memprof.analyses.findings.context import Finding, FindingContext
from memprof.analyses.findings.holders import holder_name
from memprof.analyses.findings.kind import FindingKind
from memprof.trace import NONE, Category, Mask, pick
from memprof.trace.columns import scatter_max


def find(context: FindingContext, unexplained: Mask) -> Iterator[Finding]:
    """A line counts only if none of its passes is differentiated, and the recording shows that none
    will be: the script ended, or the graph was freed."""
    run, rows, ops = context.run, context.rows, context.trace.ops
    if not run.nested.creates_graph.any():
        return
    span = run.phases.span_of_op
    frame = np.where(run.nested.creates_graph, scatter_max(span, ops.frame, len(ops))[span], NONE)
    line = pick(run.places.frame_source, frame)
    is_unused = (line >= 0) & ~np.isin(line, line[run.autograd.has_backward])
    # What only the graph holds was last read by the engine, and is not a gradient that it returned.
    is_in_graph = pick(is_unused, rows.maker, False) & ~context.labelled(Category.GRADIENT)
    is_in_graph &= pick(run.autograd.node, rows.last_user) >= 0
    is_in_graph &= context.at_peak & (rows.last_use < context.peak.time_ns)
    if not context.is_whole_script:
        is_in_graph &= ~run.lifetimes.is_never_freed
    for own in context.groups(unexplained & is_in_graph, pick(line, rows.maker)):
        called_at = int(frame[rows.maker[own[-1]]])
        if context.is_large(size := context.size(own)):
            message = (
                f"The gradients at {phrases.line(context, called_at)} are computed with "
                "`create_graph=True`, and keep that graph, but nothing differentiates them."
            )
            source = phrases.source_at(context, called_at)
            fix = "If you need no derivative of them, pass `create_graph=False` there."
            yield Finding(own, size, source, holder_name(context, own), message, fix)


def accumulating_frame(context: FindingContext) -> int | None:
    """Returns the frame of a `backward(create_graph=True)`. Each `.grad` then holds a graph that
    leads back to its own tensor, and the garbage collector cannot free that cycle."""
    run = context.run
    nodes = run.accumulations.node  # `autograd.grad` reaches such nodes, and runs none
    ops = nodes[run.nested.creates_graph[nodes]]
    return int(context.trace.ops.frame[ops[-1]]) if len(ops) else None


KIND = FindingKind("create_graph", find, unpredicted=("create_graph=False", "gradients' graphs"))
