"""The last pass."""

import numpy as np

from memprof.graph.phases import BACKWARD, OTHER
from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.trace import NEVER, Category, Mask


def label_the_rest(run: RunIndex, labels: Labels) -> Labels:
    """What is left is named for when it was made. Where that says nothing it stays unknown, which
    is better than a guess."""
    lifetimes, usage = run.lifetimes, run.usage
    is_unseen = lifetimes.is_preexisting & ~usage.is_mentioned & (run.trace.allocations.frame < 0)
    return (
        labels.give(
            Category.AUTOGRAD_DETAIL,
            "made by backward and not a gradient",
            lifetimes.phase == BACKWARD,
        )
        .give(Category.TEMPORARY, "scratch between backward and what follows", between_passes(run))
        .give(
            Category.ACTIVATION,
            "the result of an earlier forward pass",
            usage.stated(Category.ACTIVATION),
        )
        .give(Category.UNTRACED, "from before the recording", is_unseen)
        .give(Category.UNKNOWN, "no rule applies", np.ones(len(is_unseen), bool))
    )


def between_passes(run: RunIndex) -> Mask:
    """Made after a backward pass and gone by the next phase, as the norms that clip gradients."""
    lifetimes, spans = run.lifetimes, run.phases.spans
    follows_backward = np.append(False, spans.name == BACKWARD)[lifetimes.span.clip(0)]
    next_start = np.append(spans.start, [NEVER, NEVER])[lifetimes.span + 1]
    found: Mask = (
        (lifetimes.phase == OTHER) & follows_backward & (run.trace.allocations.end < next_start)
    )
    return found
