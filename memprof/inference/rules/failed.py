"""The passes for what was made just before a request failed.

Other rules tell what a pass keeps from what it frees. One that was cut short has freed nothing of
its last work, and no backward pass follows it.
"""

import numpy as np

from memprof.graph.matching import ops_named
from memprof.graph.phases import BACKWARD, FORWARD, OPTIMIZER
from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.inference.rules.without_ids.shapes import accumulating_ops, first_arguments
from memprof.semantics import optimizers
from memprof.trace import Category, Evidence, Ints, Mask, pick
from memprof.trace.columns import mask_of, scatter_max
from memprof.trace.shapes import holds_one_of


def find_unfinished(run: RunIndex, labels: Labels) -> Labels:
    """An optimizer's state starts as zeros or as a copy, and its scratch is computed."""
    lifetimes, usage, made = run.lifetimes, run.usage, run.trace.allocations
    is_left = _in_failed_span(run, must_end=True) & lifetimes.outlives_span
    if not is_left.any():
        return labels
    is_named = pick(run.trace.ops.name, made.op) >= 0
    is_computed = np.where(
        is_named,
        ~usage.made_by(ops_named(run.trace, optimizers.STARTS_STATE)),
        usage.made_under(optimizers.OWN_CODE) & ~usage.made_under(optimizers.STARTING_STATE),
    )
    in_flight = is_left & (lifetimes.phase == BACKWARD) & ~usage.made_by(run.nested.recomputes)
    in_flight &= ~_could_be_stored(run)
    return labels.give(
        Category.TEMPORARY,
        "scratch of the optimizer's step",
        is_left & (lifetimes.phase == OPTIMIZER) & is_computed,
    ).give(Category.AUTOGRAD_DETAIL, "made by backward and not a gradient", in_flight)


def find_last_activations(run: RunIndex, labels: Labels) -> Labels:
    """The loss is computed outside any module, and is often what fails."""
    in_forward = _in_failed_span(run, must_end=False) & (run.lifetimes.phase == FORWARD)
    return labels.give(Category.ACTIVATION, "made by a forward pass", in_forward)


def _in_failed_span(run: RunIndex, must_end: bool) -> Mask:
    """With `must_end`, no operator of that stretch came after the failure."""
    trace, phases = run.trace, run.phases
    count, times = len(phases.spans), trace.ooms.time[: 0 if trace.simulation else None]
    span = np.searchsorted(phases.spans.start, times, "right") - 1
    last_start = scatter_max(phases.span_of_op, trace.ops.start, count)
    is_last = (pick(last_start, span) <= times) | (not must_end)
    return pick(mask_of(span[is_last], count), run.lifetimes.span, False)


def _could_be_stored(run: RunIndex) -> Mask:
    """A `.grad` is as large as its weight, and AccumulateGrad has run since it was made."""
    made, ops = run.trace.allocations, run.trace.ops
    if run.has_flow or not run.trace.has(Evidence.OPERATORS):  # then weights have rows
        return np.isin(made.bytes, made.bytes[run.lifetimes.is_persistent])
    last: Ints = scatter_max(
        run.phases.span_of_op[run.autograd.accumulates],
        ops.end[run.autograd.accumulates],
        len(run.phases.spans),
    )
    found: Mask = made.start <= pick(last, run.lifetimes.span)
    if sizes := [each.bytes for each in first_arguments(run, accumulating_ops(run))]:
        found &= holds_one_of(made.bytes, np.array(sizes))
    return found
