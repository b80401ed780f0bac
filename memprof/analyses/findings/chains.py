"""Follows a large tensor through the operators that reshape, scale or cast it."""

import re
from collections.abc import Callable

import numpy as np

from memprof.analyses.findings.context import FindingContext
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
    flow = context.run.flow
    return _search(context, op, lambda at: flow.producers_of(at, is_followed), stops)


def downstream(context: FindingContext, op: int, is_followed: Mask, stops: Mask) -> list[int]:
    """The same search as `upstream`, along the forward operators that follow `op`."""
    flow, is_forward = context.run.flow, _is_forward(context)

    def readers(at: int) -> list[int]:
        return [each for each in flow.consumers_of(at, is_followed) if is_forward[each]]

    return _search(context, op, readers, stops)


def connected(context: FindingContext, ops: Ints, is_followed: Mask, within: Mask) -> Ints:
    """Returns `ops`, and the operators in `within` that share an allocation in `is_followed` with
    one of them, directly or through others."""
    flow = context.run.flow
    relations = flow.producers_of, flow.consumers_of, flow.other_readers

    def neighbours(op: int) -> list[int]:
        return [each for related in relations for each in related(op, is_followed) if within[each]]

    return np.unique([*ops.tolist(), *flow.search(ops.tolist(), neighbours)])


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


def _search(
    context: FindingContext, start: int, step: Callable[[int], list[int]], stops: Mask
) -> list[int]:
    return context.run.flow.search(
        [start], lambda op: () if op != start and stops[op] else step(op)
    )


def widens(context: FindingContext, op: int, elements: int, factor: int) -> bool:
    """Whether `op` is a layer with weights whose output of `elements` is at least `factor` times
    its input. An embedding lookup does not count."""
    uses = context.trace.uses
    inputs = uses.take(np.arange(*np.searchsorted(uses.op, [op, op + 1])))
    data = inputs.take(~context.is_weight[inputs.allocation])
    is_lookup = not context.strings.where(data.dtype, is_floating).any()
    largest_input = element_counts(context.strings, data.shape).max(initial=0)
    return bool(context.reads_weight[op] and not is_lookup and largest_input * factor <= elements)
