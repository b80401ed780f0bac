"""Handles a recording of the first step, in which the optimizer state does not exist yet."""

from dataclasses import replace

import numpy as np

from memprof.predict.step import Step
from memprof.trace import BEFORE, NEVER, Category, Mask, Phase


def late_optimizer_state(step: Step) -> Mask:
    """Returns a mask of the optimizer state that was created after the last recorded backward pass.
    Later steps have that state during their passes too."""
    rows, phases = step.tensors, step.phases
    backward = phases.start[phases.name == step.facts.table.strings.find(Phase.BACKWARD)]
    is_late = rows.start > backward.max(initial=BEFORE) if len(backward) else False
    found: Mask = step.labelled(Category.OPTIMIZER_STATE) & (step.ends == NEVER) & is_late
    return found


def as_later_step(step: Step) -> Step:
    """Returns the step with that state alive from the start."""
    rows = step.tensors
    return replace(
        step, tensors=rows.replace(start=np.where(late_optimizer_state(step), BEFORE, rows.start))
    )
