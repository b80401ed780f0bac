"""Follows a large tensor through the operators that reshape, scale or cast it."""

import re
from collections.abc import Callable

import numpy as np

from memprof.analyses.findings.context import FindingContext
from memprof.graph.digraph import READ, id_of
from memprof.graph.matching import ops_named
from memprof.trace import BEFORE, NEVER, Ints, Mask, pick
from memprof.trace.columns import mask_of
from memprof.trace.shapes import element_counts, is_floating


def ops_in_peak_iteration(context: FindingContext, pattern: re.Pattern[str]) -> list[int]:
    """Returns the operators that match `pattern` in the iteration of the peak. Those of backward
    are left out, unless they recompute a checkpoint."""
    ops, ends = context.trace.ops, context.iteration_ends
    since = ends[ends < context.peak.time_ns].max(initial=BEFORE)
    until = ends[ends >= context.peak.time_ns].min(initial=NEVER)
    found = ops_named(context.trace, pattern) & (ops.start > since) & (ops.start <= until)
    return np.flatnonzero(found & _is_forward(context)).tolist()


def upstream(context: FindingContext, op: int, is_followed: Mask, stops: Mask) -> list[int]:
    """Returns the operators that lead to `op` through the allocations in `is_followed`. The search
    includes the operators in `stops`, but does not pass them."""
    graph = context.run.digraph

    def producers(at: int) -> list[int]:
        inputs = [t for t in graph.before(at, READ) if is_followed[id_of(t)]]
        return [each for tensor in inputs for each in graph.predecessors[tensor]]

    return _walk(context, op, stops, producers)


def downstream(context: FindingContext, op: int, is_followed: Mask, stops: Mask) -> list[int]:
    """The same search as `upstream`, along the forward operators that follow `op`."""
    graph, is_forward = context.run.digraph, _is_forward(context)

    def readers(at: int) -> list[int]:
        results = [t for t in graph.outputs_of(at) if is_followed[id_of(t)]]
        return [
            each for result in results for each in graph.after(result, READ) if is_forward[each]
        ]

    return _walk(context, op, stops, readers)


def connected(context: FindingContext, ops: Ints, is_followed: Mask, within: Mask) -> Ints:
    """Returns `ops`, and the operators in `within` that share an allocation in `is_followed` with
    one of them, directly or through others."""
    graph, sources = context.run.digraph, ops.tolist()

    def neighbours(op: int) -> list[int]:
        tensors = [
            t for t in graph.outputs_of(op) + graph.before(op, READ) if is_followed[id_of(t)]
        ]
        found = [each for t in tensors for each in (*graph.predecessors[t], *graph.after(t, READ))]
        return [
            *(each for each in found if within[each]),
            *(sources if op == sources[0] else ()),
        ]

    return np.unique([*sources, *(op for _, op in graph.search(sources[0], neighbours))])


def first_input(context: FindingContext, op: int) -> int | None:
    uses = context.trace.uses
    at = int(np.searchsorted(uses.op, op))
    return int(uses.allocation[at]) if at < len(uses) and uses.op[at] == op else None


def made_by(context: FindingContext, ops: list[int], backward_of: list[int]) -> Mask:
    """Marks the results of `ops`, and those of the `grad_fn` of each operator in `backward_of`."""
    count = len(context.trace.ops)
    forward = pick(
        mask_of(np.array(backward_of, np.int64), count), context.run.autograd.forward, False
    )
    makers: Mask = mask_of(np.array(ops, np.int64), count) | (
        forward & ~context.run.nested.recomputes
    )
    return context.run.usage.made_by(makers)


def _is_forward(context: FindingContext) -> Mask:
    return (context.run.autograd.node < 0) | context.run.nested.recomputes


def _walk(
    context: FindingContext, start: int, stops: Mask, step: Callable[[int], list[int]]
) -> list[int]:
    found = context.run.digraph.search(
        start, lambda op: () if op != start and stops[op] else step(op)
    )
    return [op for _, op in found]


def widens(context: FindingContext, op: int, elements: int, factor: int) -> bool:
    """Whether `op` is a layer with weights whose output of `elements` is at least `factor` times
    its input. An embedding lookup does not count."""
    uses = context.trace.uses
    inputs = uses.take(np.arange(*np.searchsorted(uses.op, [op, op + 1])))
    data = inputs.take(~context.is_weight[inputs.allocation])
    is_lookup = not context.strings.where(data.dtype, is_floating).any()
    largest_input = element_counts(context.strings, data.shape).max(initial=0)
    return bool(context.reads_weight[op] and not is_lookup and largest_input * factor <= elements)
