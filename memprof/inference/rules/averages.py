"""The pass for moving averages of the weights.

An average that is kept in a copy of the model is reported as parameters, so this pass runs before
the reported roles. The graph distinguishes it: weights flow into it, and it flows into nothing. A
master copy in higher precision is not used by forward either, but flows back into the weights.
"""

import numpy as np

from memprof.graph.matching import in_scope
from memprof.graph.phases import BACKWARD
from memprof.graph.run_index import RunIndex
from memprof.inference.rules.reported import reported_gradients
from memprof.inference.rules.rule import Pass, Rule, RuleContext, Traces
from memprof.inference.rules.weight_evidence import weight_arguments
from memprof.semantics import optimizers
from memprof.trace import NEVER, Category, Mask, pick
from memprof.trace.columns import mask_of
from memprof.trace.shapes import element_counts


def _passes_and_steps(run: RunIndex) -> tuple[Mask, Mask]:
    """Selects the operators of forward and backward passes, and those of optimizer steps."""
    in_pass = run.phases.runs_model | (run.phases.of_op == BACKWARD)
    return in_pass, in_scope(run.trace, optimizers.STEP, run.trace.ops.start)


def _writers(run: RunIndex, allocations: Mask) -> Mask:
    uses = run.trace.uses
    return mask_of(uses.op[allocations[uses.allocation] & (uses.writes > 0)], len(run.trace.ops))


def _updated_in_place(context: RuleContext) -> Mask:
    run = context.run
    usage, flow, size = run.usage, run.flow, run.trace.allocations.bytes
    in_pass, in_step = _passes_and_steps(run)
    weights = run.lifetimes.is_persistent & usage.used_by(in_pass)
    copies = (
        run.lifetimes.is_persistent & ~usage.used_by(in_pass | in_step) & ~reported_gradients(run)
    )
    shapes = usage.first_shape[weights & usage.reported_as(Category.PARAMETER)]
    is_alike = np.isin(size, size[weights]) | np.isin(usage.first_shape, shapes)  # in any dtype
    copies &= usage.written_by(np.cumsum(in_pass) > 0) & is_alike
    if copies.any():
        copies &= usage.written_by(flow.dependents(weights))
        copies &= ~flow.inputs_of(flow.upstream(_writers(run, weights) & ~in_pass, ~in_pass))
    return copies


def _replaced(context: RuleContext) -> Mask:
    """`average = 0.99 * average + 0.01 * weight` makes a new tensor each time. It is computed from
    a weight and from the last such tensor, and is kept through a pass that does not use it.
    Hand-written optimizer state is too, but gradients flow into that."""
    run = context.run
    trace, usage, flow, made = run.trace, run.usage, run.flow, run.trace.allocations
    in_pass, in_step = _passes_and_steps(run)
    outside, in_use = ~in_pass & ~in_step, usage.used_by(in_pass | in_step)
    weights = usage.reported_as(Category.PARAMETER) | usage.reported_as(Category.BUFFER)
    weights = (weights | weight_arguments(run) | usage.written_by(in_step)) & in_use
    weights &= run.lifetimes.is_persistent & usage.used_by(outside)
    if not weights.any():
        return context.nothing()

    pass_starts = np.append(trace.ops.start[in_pass], NEVER)
    next_pass = pass_starts[np.searchsorted(pass_starts, made.start)]
    gradients = reported_gradients(run) | (run.lifetimes.phase == BACKWARD)
    kept = (made.end >= next_pass) & ~in_use & ~gradients & ~usage.made_by(~outside)
    # A tensor that was never used has no shape, so take that of its operator's first input.
    uses = trace.uses
    input_shape = pick(uses.shape, usage.first_input_of_maker())
    shape = np.where(usage.first_use >= 0, usage.first_shape, input_shape)
    kept &= np.isin(shape, uses.shape[weights[uses.allocation]])
    kept &= made.bytes >= element_counts(trace.strings, shape)
    if not (kept & usage.used_by(outside)).any():
        return context.nothing()

    outside &= ~_writers(run, weights)
    combines_both = flow.dependents(weights, outside) & flow.dependents(kept, outside)
    new = kept & usage.made_by(combines_both & ~flow.dependents(gradients, outside))
    found = new | (
        kept & flow.inputs_of(flow.upstream(mask_of(made.op[new], len(outside)), outside))
    )
    feeds_weights = flow.inputs_of(flow.upstream(_writers(run, weights) & ~in_pass, outside))
    averages: Mask = found & ~feeds_weights
    return averages


WEIGHT_AVERAGES = Pass(
    "weight averages",
    Traces.WITH_IDS,
    (
        Rule(
            Category.BUFFER,
            "a copy of a weight that is updated, but never used by forward",
            _updated_in_place,
        ),
        Rule(
            Category.BUFFER,
            "computed from a weight and its own last value, and never used by forward",
            _replaced,
        ),
    ),
)
