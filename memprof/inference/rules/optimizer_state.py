"""The passes for optimizer state that no optimizer lists.

Weights and gradients are labelled by now. Apart from those, the only memory that an optimizer keeps
from one step to the next is its state.
"""

import numpy as np

from memprof.graph.matching import in_scope
from memprof.graph.phases import OPTIMIZER
from memprof.graph.run_index import RunIndex
from memprof.inference.rules.rule import Pass, Rule, RuleContext, Traces
from memprof.semantics import optimizers
from memprof.trace import NEVER, Category, Evidence, Mask, pick


def _kept_by_step(context: RuleContext) -> Mask:
    run, allocations = context.run, context.run.trace.allocations
    # A hand-written step has no scope, so its last local variables outlive its last operator.
    is_scoped = in_scope(run.trace, optimizers.STEP, allocations.start)
    is_used_later = pick(run.phases.span_of_op, run.usage.last_user) > run.lifetimes.span
    found: Mask = _outlives_its_step(run) & (is_scoped | is_used_later | (allocations.end == NEVER))
    return found


def _used_only_by_optimizer(context: RuleContext) -> Mask:
    run = context.run
    return run.lifetimes.is_persistent & run.usage.in_update & ~run.usage.in_forward


def _kept_by_step_without_ids(context: RuleContext) -> Mask:
    run, lifetimes = context.run, context.run.lifetimes
    is_kept = _outlives_its_step(run)
    if not run.trace.has(Evidence.OPERATORS):  # a snapshot does not show when a step ends
        is_kept &= lifetimes.outlives_span
    return is_kept | (lifetimes.is_preexisting & run.usage.made_under(optimizers.STEP_CODE))


def _outlives_its_step(run: RunIndex) -> Mask:
    allocations, updates = run.trace.allocations, run.phases.updates
    update = np.searchsorted(updates.start, allocations.start, "right") - 1
    found: Mask = (run.lifetimes.phase == OPTIMIZER) & (
        allocations.end > pick(updates.end, update, NEVER)
    )
    return found


OPTIMIZER_STATE = Pass(
    "optimizer state",
    Traces.WITH_IDS,
    (
        Rule(
            Category.OPTIMIZER_STATE,
            "allocated by the optimizer step, and kept after it",
            _kept_by_step,
        ),
        Rule(
            Category.OPTIMIZER_STATE,
            "persistent, and used only by the optimizer",
            _used_only_by_optimizer,
        ),
    ),
)

OPTIMIZER_STATE_WITHOUT_IDS = Pass(
    "optimizer state",
    Traces.WITHOUT_IDS,
    (
        Rule(
            Category.OPTIMIZER_STATE,
            "allocated by the optimizer step, and kept after it",
            _kept_by_step_without_ids,
        ),
    ),
)
