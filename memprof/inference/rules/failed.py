"""The passes for what was made just before a request failed.

Other rules tell what a pass keeps from what it frees. One that was cut short has freed nothing of
its last work, and no backward pass follows it.
"""

import numpy as np

from memprof.graph.matching import ops_named
from memprof.graph.phases import BACKWARD, FORWARD, OPTIMIZER
from memprof.graph.run_index import Structure
from memprof.inference.labels import Labels
from memprof.inference.rules.without_ids.shapes import accumulating_ops, first_arguments
from memprof.semantics import optimizers
from memprof.trace import Category, Evidence, Ints, Mask, pick
from memprof.trace.columns import greatest, marked
from memprof.trace.shapes import holds_one_of


def find_unfinished(run: Structure, labels: Labels) -> Labels:
    """An optimizer's state starts as zeros or as a copy, and its scratch is computed."""
    lives, usage, made = run.lives, run.usage, run.trace.allocations
    is_left = _in_failed_stretch(run, must_end=True) & lives.outlives_stretch
    if not is_left.any():
        return labels
    is_named = pick(run.trace.ops.name, made.op) >= 0
    is_computed = np.where(
        is_named,
        ~usage.made_by(ops_named(run.trace, optimizers.STARTS_STATE)),
        usage.made_under(optimizers.OWN_CODE) & ~usage.made_under(optimizers.STARTING_STATE),
    )
    in_flight = is_left & (lives.phase == BACKWARD) & ~usage.made_by(run.nested.recomputes)
    in_flight &= ~_could_be_stored(run)
    return labels.give(
        Category.TEMPORARY,
        "scratch of the optimizer's step",
        is_left & (lives.phase == OPTIMIZER) & is_computed,
    ).give(Category.AUTOGRAD_DETAIL, "made by backward and not a gradient", in_flight)


def find_last_activations(run: Structure, labels: Labels) -> Labels:
    """The loss is computed outside any module, and is often what fails."""
    in_forward = _in_failed_stretch(run, must_end=False) & (run.lives.phase == FORWARD)
    return labels.give(Category.ACTIVATION, "made by a forward pass", in_forward)


def _in_failed_stretch(run: Structure, must_end: bool) -> Mask:
    """With `must_end`, no operator of that stretch came after the failure."""
    trace, phases = run.trace, run.phases
    count, times = len(phases.stretches), trace.ooms.time[: 0 if trace.simulation else None]
    stretch = np.searchsorted(phases.stretches.start, times, "right") - 1
    last_start = greatest(phases.stretch_of_op, trace.ops.start, count)
    is_last = (pick(last_start, stretch) <= times) | (not must_end)
    return pick(marked(stretch[is_last], count), run.lives.stretch, False)


def _could_be_stored(run: Structure) -> Mask:
    """A `.grad` is as large as its weight, and AccumulateGrad has run since it was made."""
    made, ops = run.trace.allocations, run.trace.ops
    if run.has_flow or Evidence.OPERATORS not in run.trace.evidence:  # then weights have rows
        return np.isin(made.bytes, made.bytes[run.lives.is_lasting])
    last: Ints = greatest(
        run.phases.stretch_of_op[run.autograd.accumulates],
        ops.end[run.autograd.accumulates],
        len(run.phases.stretches),
    )
    found: Mask = made.start <= pick(last, run.lives.stretch)
    if sizes := [each.bytes for each in first_arguments(run, accumulating_ops(run))]:
        found &= holds_one_of(made.bytes, np.array(sizes))
    return found
