"""The passes for gradients that the source does not report.

A backward pass exists to leave gradients behind, and frees everything else that it allocates,
except kernels' workspaces. The graph shows the gradients that AccumulateGrad stores.
`autograd.grad` and FSDP bypass it, and a recording may start or end between two passes, so the
other rules use whichever end of a gradient's lifetime was recorded.
"""

from memprof.graph.matching import in_scope
from memprof.graph.phases import BACKWARD
from memprof.inference.backward_results import (
    outlives_backward,
    outlives_backward_with_gradient_size,
)
from memprof.inference.rules.rule import Pass, Rule, RuleContext, Traces
from memprof.semantics import optimizers
from memprof.trace import NEVER, Category, Mask
from memprof.trace.columns import mask_of


def _accumulated(context: RuleContext) -> Mask:
    """A reentrant checkpoint's input is a leaf too, but its gradient is freed inside the pass."""
    lifetimes = context.run.lifetimes
    _, stored, _ = context.run.accumulation_columns
    lasts = lifetimes.is_preexisting | ((lifetimes.phase == BACKWARD) & lifetimes.outlives_span)
    found: Mask = mask_of(stored, len(lasts)) & lasts
    return found


def _read_by_optimizer(context: RuleContext) -> Mask:
    run, usage = context.run, context.run.usage
    is_written = usage.written_by(run.phases.of_op == BACKWARD) & ~usage.in_forward
    found: Mask = ((run.lifetimes.phase == BACKWARD) | is_written) & usage.in_update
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
