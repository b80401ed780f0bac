"""Weights that a forward pass makes, after the profiler has listed the module's parameters."""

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
from memprof.semantics import marks, operators
from memprof.trace import Category, Evidence, Ints, Mask, pick
from memprof.trace.columns import group_ids, mask_of, scatter_max, scatter_min


def created_in_forward(context: RuleContext) -> Mask:
    """Such a weight is made once and kept, where noise is made again in each pass. It is made from
    no other tensor, as a cast or a cache is, unless it goes on to be trained pass after pass."""
    run, labels, usage = context.run, context.labels, context.run.usage
    made: Mask = labels.missing & (run.lifetimes.phase == FORWARD) & usage.in_forward
    made &= ~usage.made_by(run.autograd.makes_node) & ~usage.reported_as(Category.ACTIVATION)
    made &= ~usage.used_in(usage.as_argument(operators.STATISTICS_ARGUMENTS))
    is_lazy = made & usage.made_under(marks.MATERIALIZING)
    if not (made & run.lifetimes.is_never_freed).any():
        return is_lazy

    turn = _turns(run)
    is_trained = receives_gradient(run, labels, made)
    is_own = _from_nothing(run, labels, made)
    is_own &= (is_trained & ~data_of_layers(run, labels)) | _looks_untrained(run)
    is_renewed = _is_renewed(run, is_own, turn)
    reads = run.trace.uses.take((run.phases.of_op == FORWARD)[run.trace.uses.op])
    is_reused = _spans_turns(reads.allocation, turn[reads.op], len(made))
    is_weight = (is_own & ~is_renewed) | (is_reused & (is_own | is_trained))
    found: Mask = is_lazy | (is_weight & run.lifetimes.is_never_freed)
    return found


def _from_nothing(run: RunIndex, labels: Labels, made: Mask) -> Mask:
    takes_values = run.phases.forward_or_other() & ~ops_named(run.trace, operators.TAKES_SHAPE_ONLY)
    computes = run.flow.dependents((run.lifetimes.is_given & ~made) | ~labels.missing, takes_values)
    is_computed = run.flow.results_of(computes) | run.usage.written_by(
        computes & run.phases.runs_model
    )
    return made & ~is_computed


def _looks_untrained(run: RunIndex) -> Mask:
    """With no backward pass and no census to say, a weight is random numbers in a weight's place.
    A cached constant, such as a window or a mask, is not random."""
    trace, usage = run.trace, run.usage
    if trace.has(Evidence.LIVE_SCAN):
        return np.zeros(len(trace.allocations), bool)
    in_forward = run.phases.of_op == FORWARD
    is_random = run.flow.downstream(ops_named(trace, operators.RANDOM) & in_forward, in_forward)
    is_undone = usage.used_by(mask_of(run.autograd.forward, len(in_forward)))
    is_placed = weight_arguments(run) | right_operands(run)
    return is_placed & ~is_undone & (usage.made_by(is_random) | usage.written_by(is_random))


def _is_renewed(run: RunIndex, chosen: Mask, turn: Ints) -> Mask:
    """Whether the same line made others that are gone, or made them in several passes."""
    allocations = run.trace.allocations
    site, sites = group_ids(allocations.frame, pick(run.trace.ops.name, allocations.op))
    repeats = _spans_turns(site[chosen], pick(turn, allocations.op[chosen]), len(sites))
    return (repeats | mask_of(site[chosen & ~run.lifetimes.is_never_freed], len(sites)))[site]


def _turns(run: RunIndex) -> Ints:
    """For each operator, a number for its pass. Passes with no backward between them are one
    stretch, and differ in the outermost module's call."""
    calls = run.trace.calls
    outermost = pick(calls.outermost(), run.trace.ops.call)
    return group_ids(run.phases.span_of_op, outermost)[0]


def _spans_turns(groups: Ints, turn: Ints, count: int) -> Mask:
    return scatter_min(groups, turn, count) < scatter_max(groups, turn, count)
