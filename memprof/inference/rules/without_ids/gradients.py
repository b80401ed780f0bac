"""Gradients, by their lifetimes and sizes."""

import numpy as np

from memprof.graph.phases import BACKWARD
from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.inference.rules.gradients import cleared, is_seed, left
from memprof.inference.rules.without_ids.shapes import accumulating_ops, first_arguments
from memprof.trace import NEVER, Category, Evidence, Mask, pick
from memprof.trace.shapes import BLOCK_SLACK


def infer_gradients(run: RunIndex, labels: Labels) -> Labels:
    """A backward pass frees all that it makes, except gradients and kernels' workspaces. Those two
    differ in size: a gradient is as large as a weight."""
    is_copy = run.usage.made_by(run.autograd.accumulates) & run.lifetimes.outlives_span
    return (
        labels.give(Category.GRADIENT, "copied by AccumulateGrad", is_copy)
        .give(Category.GRADIENT, "cleared by zero_grad", cleared(run))
        .give(Category.GRADIENT, "made by backward and alive after it", left_like_a_weight(run))
        .give(
            Category.GRADIENT,
            "alive as backward ends, and sized like a weight",
            _ends_backward(run, labels.of(Category.TEMPORARY)),
        )
    )


def left_like_a_weight(run: RunIndex) -> Mask:
    """AccumulateGrad's shapes, where a trace has them, give the sizes of the weights."""
    found, size = left(run), run.trace.allocations.bytes
    sizes = np.sort([each.bytes for each in first_arguments(run, accumulating_ops(run))])
    if len(sizes):
        below = pick(sizes, np.searchsorted(sizes, size, "right") - 1, 0)
        found &= run.lifetimes.on_cpu | (size - below <= BLOCK_SLACK)
    return found


def _ends_backward(run: RunIndex, is_workspace: Mask) -> Mask:
    """In a snapshot, gradients that are cleared at once seem to die inside their pass. They are
    what is alive at its last request and has the size of something that lived all through it."""
    allocations, lifetimes = run.trace.allocations, run.lifetimes
    if run.trace.has(Evidence.OPERATORS):
        return np.zeros(len(allocations), bool)
    persistent = allocations.bytes[lifetimes.is_persistent & (allocations.end == NEVER)]
    at_end = allocations.end > pick(run.phases.spans.end, lifetimes.span, NEVER)
    is_sized = np.isin(allocations.bytes, persistent)
    # A pass that leaves its gradients has others in flight at its end.
    at_end &= ~np.isin(lifetimes.span, lifetimes.span[left(run) & is_sized & ~is_workspace])
    found: Mask = (lifetimes.phase == BACKWARD) & at_end & is_sized & ~is_seed(run)
    return found
