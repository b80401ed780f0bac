"""The batch and the activations, by when they were made."""

import numpy as np

from memprof.graph.phases import BACKWARD, FORWARD, OTHER
from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.inference.rules.data import loaded
from memprof.trace import NEVER, Category, Evidence, Mask, pick


def infer_data(run: RunIndex, labels: Labels) -> Labels:
    """A batch is made between the passes, and is alive when the next forward pass starts. So is a
    weight, which has the size of another, and other state, which is never freed."""
    allocations, lifetimes, spans = run.trace.allocations, run.lifetimes, run.phases.spans
    is_forward = spans.name == FORWARD
    next_forward = np.append(np.where(is_forward, spans.start, NEVER)[1:], NEVER)
    is_ready = (lifetimes.phase == OTHER) & (
        allocations.end > pick(next_forward, lifetimes.span, NEVER)
    )
    is_ready &= ~np.isin(allocations.bytes, allocations.bytes[labels.of(Category.PARAMETER)])
    too_short_to_tell = is_forward.sum() == 1 and run.trace.has(Evidence.OPERATORS)
    is_ready &= (allocations.end < NEVER) | too_short_to_tell
    return labels.give(Category.INPUT, "made by a DataLoader", loaded(run)).give(
        Category.INPUT, "made ahead of a forward pass and alive in it", is_ready
    )


def infer_activations(run: RunIndex, labels: Labels) -> Labels:
    """Scratch has its label, so the rest of what forward work makes is an activation, wherever
    that work runs."""
    made_by, activation = run.usage.made_by, Category.ACTIVATION
    is_kept = made_by(run.nested.keeps_graph) & run.lifetimes.outlives_span
    return (
        labels.give(activation, "recomputed in backward", made_by(run.nested.recomputes))
        .give(activation, "saved for backward", run.is_saved)
        .give(activation, "made by a forward pass", _made_by_forward(run))
        .give(activation, "kept by the graph of a double backward", is_kept)
    )


def _made_by_forward(run: RunIndex) -> Mask:
    """With no backward pass to end it, a forward phase takes in whatever the program does between
    two calls of its model. Stacks tell that apart."""
    in_forward: Mask = run.lifetimes.phase == FORWARD
    if not len(run.trace.frames) or not run.phases.runs_model.any():
        return in_forward
    next_phase = pick(np.append(run.phases.spans.name[1:], OTHER), run.lifetimes.span)
    found: Mask = in_forward & ((next_phase == BACKWARD) | ~run.lifetimes.is_given)
    return found
