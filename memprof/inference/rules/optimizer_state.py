"""The pass for optimizer state that no optimizer has listed."""

import numpy as np

from memprof.graph.matching import in_scope
from memprof.graph.phases import OPTIMIZER
from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.semantics import optimizers
from memprof.trace import NEVER, Category, Mask, pick


def find_optimizer_state(run: RunIndex, labels: Labels) -> Labels:
    """Weights and gradients have their labels by now. An update needs nothing else that lasts
    from one step to the next, except its own state."""
    allocations, lifetimes, usage = run.trace.allocations, run.lifetimes, run.usage
    # A hand-written step has no scope, so its last locals outlive its last operator.
    is_scoped = in_scope(run.trace, optimizers.STEP, allocations.start)
    is_used_later = pick(run.phases.span_of_op, usage.last_user) > lifetimes.span
    is_kept = outlives_its_update(run) & (is_scoped | is_used_later | (allocations.end == NEVER))
    is_private = lifetimes.is_persistent & usage.in_update & ~usage.in_forward
    return labels.give(Category.OPTIMIZER_STATE, "made by the optimizer and kept", is_kept).give(
        Category.OPTIMIZER_STATE, "lasting, and used only by the optimizer", is_private
    )


def outlives_its_update(run: RunIndex) -> Mask:
    allocations, updates = run.trace.allocations, run.phases.updates
    update = np.searchsorted(updates.start, allocations.start, "right") - 1
    found: Mask = (run.lifetimes.phase == OPTIMIZER) & (
        allocations.end > pick(updates.end, update, NEVER)
    )
    return found
