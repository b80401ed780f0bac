"""The pass for memory that one operator or one update needs for a moment."""

import numpy as np

from memprof.graph.phases import OPTIMIZER
from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.trace import NEVER, Category, Evidence, Mask
from memprof.trace.shapes import LARGEST_NUMBER


def find_scratch(run: RunIndex, labels: Labels) -> Labels:
    """Scratch is told by its lifetime alone, since nothing else gets to see it. The optimizer's
    state has its label by now, so the rest of what an update makes is scratch too."""
    is_unsaved = ~run.is_saved
    in_update = (run.lifetimes.phase == OPTIMIZER) & is_unsaved
    return (
        labels.give(
            Category.TEMPORARY, "freed inside the operator that made it", run.lifetimes.is_scratch
        )
        .give(Category.TEMPORARY, "a number wrapped for one operator", _wrapped(run) & is_unsaved)
        .give(Category.TEMPORARY, "scratch of the optimizer's step", in_update)
    )


def _wrapped(run: RunIndex) -> Mask:
    """`x * 2` puts the 2 in a tensor just before the operator starts."""
    allocations, starts = run.trace.allocations, run.trace.ops.start
    second_next = np.append(starts, [NEVER, NEVER])[np.searchsorted(starts, allocations.start) + 1]
    is_bare = (
        (allocations.op < 0) & ~run.lifetimes.is_preexisting & (run.trace.has(Evidence.OPERATORS))
    )
    found: Mask = is_bare & (allocations.end < second_next) & (allocations.bytes <= LARGEST_NUMBER)
    return found
