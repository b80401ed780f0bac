"""Weights and optimizer state, by the code that made them."""

from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.inference.rules.optimizer_state import outlives_its_update
from memprof.semantics import marks, optimizers
from memprof.trace import NEVER, Category, Evidence


def infer_state(run: RunIndex, labels: Labels) -> Labels:
    """What a constructor or an update makes and does not free is state. A module's buffers cannot
    be told from its weights, and count among them."""
    lifetimes, made_under = run.lifetimes, run.usage.made_under
    is_built = made_under(marks.BUILDING_A_LAYER, marks.LOADING_WEIGHTS)
    is_built &= run.trace.allocations.end == NEVER
    is_kept = outlives_its_update(run)
    if not run.trace.has(Evidence.OPERATORS):  # a snapshot does not show an update's end
        is_kept &= lifetimes.outlives_span
    is_kept |= lifetimes.is_preexisting & made_under(optimizers.STEP_CODE)
    return labels.give(Category.PARAMETER, "made as a module was built or moved", is_built).give(
        Category.OPTIMIZER_STATE, "made by the optimizer and kept", is_kept
    )
