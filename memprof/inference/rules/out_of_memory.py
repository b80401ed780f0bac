"""The passes for what was allocated just before an out-of-memory error.

Other rules distinguish what a phase keeps from what it frees. An interrupted phase has freed none
of its latest work, and no backward pass follows it.
"""

import numpy as np

from memprof.graph.matching import ops_named
from memprof.graph.phases import BACKWARD, FORWARD, OPTIMIZER
from memprof.graph.run_index import RunIndex
from memprof.inference.input_shapes import gradient_sizes
from memprof.inference.rules.rule import Pass, Rule, RuleContext, Traces
from memprof.semantics import optimizers
from memprof.trace import Category, Evidence, Ints, Mask, pick
from memprof.trace.columns import mask_of, scatter_max
from memprof.trace.shapes import could_be_rounded_from


def _step_temporaries(context: RuleContext) -> Mask:
    """Optimizer state starts as zeros or as a copy, whereas temporaries are computed."""
    run, usage = context.run, context.run.usage
    found = _left_by_interrupted(run, OPTIMIZER)
    if found.any():
        found &= np.where(
            pick(run.trace.ops.name, run.trace.allocations.op) >= 0,
            ~usage.made_by(ops_named(run.trace, optimizers.STATE_INIT_OPS)),
            usage.made_under(optimizers.TORCH_OPTIM_CODE)
            & ~usage.made_under(optimizers.STATE_INIT_CODE),
        )
    return found


def _backward_intermediates(context: RuleContext) -> Mask:
    run = context.run
    found = _left_by_interrupted(run, BACKWARD)
    if found.any():
        found &= ~run.usage.made_by(run.nested.recomputes) & ~_could_be_stored(run)
    return found


def _last_activations(context: RuleContext) -> Mask:
    """The loss is computed outside any module, and is often what runs out of memory."""
    run = context.run
    found: Mask = _in_failed_span(run, must_end=False) & (run.lifetimes.phase == FORWARD)
    return found


def _left_by_interrupted(run: RunIndex, phase: int) -> Mask:
    is_left: Mask = (run.lifetimes.phase == phase) & run.lifetimes.outlives_span
    return is_left & _in_failed_span(run, must_end=True)


def _in_failed_span(run: RunIndex, must_end: bool) -> Mask:
    """Selects the allocations of the phase spans in which a request failed. With `must_end`, only
    spans in which no operator started after the failure count."""
    trace, phases = run.trace, run.phases
    count, times = len(phases.spans), trace.ooms.time[: 0 if trace.simulation else None]
    span = np.searchsorted(phases.spans.start, times, "right") - 1
    last_start = scatter_max(phases.span_of_op, trace.ops.start, count)
    is_last = (pick(last_start, span) <= times) | (not must_end)
    return pick(mask_of(span[is_last], count), run.lifetimes.span, False)


def _could_be_stored(run: RunIndex) -> Mask:
    """Selects what may be a `.grad`: it is as large as a weight, and AccumulateGrad has run since
    it was allocated."""
    made, ops = run.trace.allocations, run.trace.ops
    if run.has_tensor_ids or not run.trace.has(Evidence.OPERATORS):  # then weights have rows
        return np.isin(made.bytes, made.bytes[run.lifetimes.is_persistent])
    last: Ints = scatter_max(
        run.phases.span_of_op[run.autograd.accumulates],
        ops.end[run.autograd.accumulates],
        len(run.phases.spans),
    )
    found: Mask = made.start <= pick(last, run.lifetimes.span)
    if len(sizes := gradient_sizes(run)):
        found &= could_be_rounded_from(made.bytes, sizes)
    return found


INTERRUPTED_PHASE = Pass(
    "out of memory",
    Traces.ALL,
    (
        Rule(Category.TEMPORARY, "a temporary of the optimizer step", _step_temporaries),
        Rule(
            Category.AUTOGRAD_DETAIL,
            "allocated by backward, and not a parameter's gradient",
            _backward_intermediates,
        ),
    ),
)

INTERRUPTED_FORWARD = Pass(
    "out of memory",
    Traces.WITHOUT_IDS,
    (Rule(Category.ACTIVATION, "allocated by a forward pass", _last_activations),),
)
