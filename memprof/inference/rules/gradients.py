"""The passes for gradients that the source does not report.

A backward pass exists to leave gradients behind, and frees everything else that it allocates,
except kernels' workspaces. The graph shows the gradients that AccumulateGrad stores.
`autograd.grad` and FSDP bypass it, and a recording may start or end between two passes, so the
other rules use whichever end of a gradient's lifetime was recorded.
"""

import numpy as np

from memprof.graph.matching import in_scope
from memprof.graph.phases import BACKWARD, OPTIMIZER
from memprof.inference.backward_results import (
    outlives_backward,
    outlives_backward_with_gradient_size,
)
from memprof.inference.rules.rule import Pass, Rule, RuleContext, Traces
from memprof.semantics import optimizers
from memprof.trace import NEVER, Category, Mask
from memprof.trace.columns import mask_of, scatter_max, scatter_min


def _accumulated(context: RuleContext) -> Mask:
    """A reentrant checkpoint's input is a leaf too, but its gradient is freed inside the pass."""
    lifetimes, stored = context.run.lifetimes, context.run.accumulations.gradient
    outlives_pass = lifetimes.is_preexisting | (
        (lifetimes.phase == BACKWARD) & lifetimes.outlives_span
    )
    found: Mask = mask_of(stored, len(outlives_pass)) & outlives_pass
    return found


def _read_by_optimizer(context: RuleContext) -> Mask:
    run, usage = context.run, context.run.usage
    is_written = usage.written_by(run.phases.of_op == BACKWARD) & ~usage.in_forward
    found: Mask = ((run.lifetimes.phase == BACKWARD) | is_written) & usage.in_update
    return found


def _assigned(context: RuleContext) -> Mask:
    """A program may compute `.grad` itself, as with `torch.func` or by clipping. Such a tensor is
    allocated outside the step, has the shape of what the step updates, and is read by one step
    only. The step writes to its state and to the weights."""
    run, usage, uses = context.run, context.run.usage, context.run.trace.uses
    in_step = in_scope(run.trace, optimizers.STEP, run.trace.ops.start)
    in_step &= run.phases.of_op == OPTIMIZER
    is_given = ~run.lifetimes.is_preexisting & (run.lifetimes.phase != OPTIMIZER)
    is_given &= usage.used_by(in_step) & ~usage.used_by(run.phases.runs_model)
    if not is_given.any():
        return context.nothing()
    is_update = in_step[uses.op]
    updated = uses.shape[is_update & (uses.writes > 0) & ~is_given[uses.allocation]]
    fits = is_update & np.isin(uses.shape, updated)
    # A scalar may be a learning rate or a loss scale.
    fits &= uses.shape != run.strings.find("[]")
    step = np.searchsorted(run.phases.updates.start, run.trace.ops.start[uses.op], "right")
    own, count = uses.allocation[is_update], len(is_given)
    is_read_once = scatter_min(own, step[is_update], count) == scatter_max(
        own, step[is_update], count
    )
    is_state = usage.written_by(in_step) & run.lifetimes.is_never_freed
    found: Mask = is_given & usage.used_in(fits) & is_read_once & ~is_state
    return found


def _cleared(context: RuleContext) -> Mask:
    """Selects what zero_grad fills with zeros, and the preexisting tensors that it frees."""
    run, trace = context.run, context.run.trace
    is_zeroed = run.usage.written_by(in_scope(trace, optimizers.ZERO_GRAD, trace.ops.start))
    is_freed = in_scope(trace, optimizers.ZERO_GRAD, trace.allocations.end)
    return is_zeroed | (run.lifetimes.is_preexisting & is_freed)


def _left_by_backward(context: RuleContext) -> Mask:
    run, allocations = context.run, context.run.trace.allocations
    may_be_workspace: Mask = (
        (allocations.tensor < 0) & (allocations.end == NEVER) & ~run.lifetimes.on_cpu
    )
    return outlives_backward(run) & ~may_be_workspace


def _copied_by_accumulate_grad(context: RuleContext) -> Mask:
    run = context.run
    return run.usage.made_by(run.autograd.accumulates) & run.lifetimes.outlives_span


def _left_with_gradient_size(context: RuleContext) -> Mask:
    return outlives_backward_with_gradient_size(context.run)


GRADIENTS = Pass(
    "gradients",
    Traces.WITH_IDS,
    (
        Rule(Category.GRADIENT, "stored or added to by AccumulateGrad", _accumulated),
        Rule(
            Category.GRADIENT, "written by backward and read by the optimizer", _read_by_optimizer
        ),
        Rule(
            Category.GRADIENT,
            "computed for one optimizer step, in the shape of a weight",
            _assigned,
        ),
        Rule(Category.GRADIENT, "cleared by zero_grad", _cleared),
        Rule(Category.GRADIENT, "allocated by backward, and alive after it", _left_by_backward),
    ),
)

GRADIENTS_WITHOUT_IDS = Pass(
    "gradients",
    Traces.WITHOUT_IDS,
    (
        Rule(Category.GRADIENT, "copied by AccumulateGrad", _copied_by_accumulate_grad),
        Rule(Category.GRADIENT, "cleared by zero_grad", _cleared),
        Rule(
            Category.GRADIENT, "allocated by backward, and alive after it", _left_with_gradient_size
        ),
    ),
)
