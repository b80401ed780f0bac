"""A first step, as the ones after it run."""

from dataclasses import replace

import numpy as np

from memprof.predict.step import Step
from memprof.trace import BEFORE, NEVER, Category, Mask, Phase


def late_optimizer_state(step: Step) -> Mask:
    """Optimizer state that no recorded pass has beside it, as every later one will."""
    rows, phases = step.tensors, step.phases
    backward = phases.start[phases.name == step.facts.table.strings.find(Phase.BACKWARD)]
    is_late = rows.start > backward.max(initial=BEFORE) if len(backward) else False
    found: Mask = step.labelled(Category.OPTIMIZER_STATE) & (step.ends == NEVER) & is_late
    return found


def as_later_step(step: Step) -> Step:
    rows = step.tensors
    return replace(
        step, tensors=rows.replace(start=np.where(late_optimizer_state(step), BEFORE, rows.start))
    )
