"""Finds weights that a forward pass creates, after the profiler has listed the module's
parameters."""

import numpy as np

from memprof.graph.matching import ops_named
from memprof.graph.phases import FORWARD
from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.inference.rules.rule import RuleContext
from memprof.inference.rules.weight_evidence import (
    data_of_layers,
    receives_gradient,
    right_operands,
    weight_arguments,
)
from memprof.semantics import operators, trace_patterns
from memprof.trace import Category, Evidence, Ints, Mask, pick
from memprof.trace.columns import group_ids, mask_of, scatter_max, scatter_min


def created_in_forward(context: RuleContext) -> Mask:
    """Such a weight is created once and kept, whereas noise is created again in each pass. Unlike a
    cast or a cache, it is not computed from another tensor, unless several passes then train it."""
    run, labels, usage = context.run, context.labels, context.run.usage
    made: Mask = labels.missing & (run.lifetimes.phase == FORWARD) & usage.in_forward
    made &= ~usage.made_by(run.autograd.makes_node) & ~usage.reported_as(Category.ACTIVATION)
    made &= ~usage.used_in(usage.as_argument(operators.STATISTICS_ARGUMENTS))
    is_lazy = made & usage.made_under(trace_patterns.MATERIALIZING)
    if not (made & run.lifetimes.is_never_freed).any():
        return is_lazy

    iteration = _iterations(run)
    is_trained = receives_gradient(run, labels, made)
    is_own = _not_computed_from_tensors(run, labels, made)
    is_own &= (is_trained & ~data_of_layers(run, labels)) | _random_untrained_weights(run)
    is_recreated = _is_recreated(run, is_own, iteration)
    reads = run.trace.uses.take((run.phases.of_op == FORWARD)[run.trace.uses.op])
    is_reused = _spans_iterations(reads.allocation, iteration[reads.op], len(made))
    is_weight = (is_own & ~is_recreated) | (is_reused & (is_own | is_trained))
    found: Mask = is_lazy | (is_weight & run.lifetimes.is_never_freed)
    return found


def _not_computed_from_tensors(run: RunIndex, labels: Labels, made: Mask) -> Mask:
    takes_values = run.phases.forward_or_other() & ~ops_named(run.trace, operators.TAKES_SHAPE_ONLY)
    computes = run.flow.dependents(
        (run.lifetimes.is_external & ~made) | ~labels.missing, takes_values
    )
    is_computed = run.flow.results_of(computes) | run.usage.written_by(
        computes & run.phases.runs_model
    )
    return made & ~is_computed


def _random_untrained_weights(run: RunIndex) -> Mask:
    """For a run with no backward pass and no live-tensor scan: selects random tensors that are used
    as weights. A cached constant, such as a window function or a mask, is not random."""
    trace, usage = run.trace, run.usage
    if trace.has(Evidence.LIVE_SCAN):
        return np.zeros(len(trace.allocations), bool)
    in_forward = run.phases.of_op == FORWARD
    is_random = run.flow.downstream(ops_named(trace, operators.RANDOM) & in_forward, in_forward)
    has_backward = usage.used_by(run.autograd.has_backward)
    is_used_as_weight = weight_arguments(run) | right_operands(run)
    return (
        is_used_as_weight & ~has_backward & (usage.made_by(is_random) | usage.written_by(is_random))
    )


def _is_recreated(run: RunIndex, chosen: Mask, iteration: Ints) -> Mask:
    """Whether the same line also created `chosen` tensors that were freed, or created them in
    several passes."""
    allocations = run.trace.allocations
    site, sites = group_ids(allocations.frame, pick(run.trace.ops.name, allocations.op))
    repeats = _spans_iterations(site[chosen], pick(iteration, allocations.op[chosen]), len(sites))
    return (repeats | mask_of(site[chosen & ~run.lifetimes.is_never_freed], len(sites)))[site]


def _iterations(run: RunIndex) -> Ints:
    """Returns an iteration number for each operator. Forward passes with no backward between them
    share a phase span, and differ in the outermost module call."""
    calls = run.trace.calls
    outermost = pick(calls.outermost(), run.trace.ops.call)
    return group_ids(run.phases.span_of_op, outermost)[0]


def _spans_iterations(groups: Ints, iteration: Ints, count: int) -> Mask:
    return scatter_min(groups, iteration, count) < scatter_max(groups, iteration, count)
