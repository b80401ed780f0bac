"""The passes for weights that the source does not report, and for copies that resemble weights.

Weights and data sets both outlive forward and backward. What sets a weight apart is that it is
trained, or is passed where a layer takes its weight. If modules or optimizers list their weights,
the weaker evidence is more likely to select data, and is not used.
"""

import numpy as np

from memprof.graph.matching import in_scope
from memprof.graph.phases import BACKWARD, OPTIMIZER
from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.inference.rules.late_weights import created_in_forward
from memprof.inference.rules.reported import reported_gradients
from memprof.inference.rules.rule import Pass, Rule, RuleContext, Traces
from memprof.inference.rules.weight_evidence import (
    data_of_layers,
    receives_gradient,
    right_operands,
    weight_arguments,
)
from memprof.semantics import optimizers, trace_patterns
from memprof.trace import NEVER, Category, Mask
from memprof.trace.columns import mask_of


def _averages(context: RuleContext) -> Mask:
    """A moving average of the weights is a copy of the model, and so is reported as parameters.
    The graph distinguishes it: weights flow into it, and it flows into nothing. A master copy in
    higher precision is not used by forward either, but flows back into the weights."""
    run = context.run
    trace, usage, flow, size = run.trace, run.usage, run.flow, run.trace.allocations.bytes
    in_pass = run.phases.runs_model | (run.phases.of_op == BACKWARD)
    in_step = in_scope(trace, optimizers.STEP, trace.ops.start)
    weights = run.lifetimes.is_persistent & usage.used_by(in_pass)
    copies = (
        run.lifetimes.is_persistent & ~usage.used_by(in_pass | in_step) & ~reported_gradients(run)
    )
    copies &= usage.written_by(np.cumsum(in_pass) > 0) & np.isin(size, size[weights])
    if copies.any():
        updates = mask_of(
            trace.uses.op[weights[trace.uses.allocation] & (trace.uses.writes > 0)], len(in_pass)
        )
        copies &= usage.written_by(flow.dependents(weights))
        copies &= ~flow.inputs_of(flow.upstream(updates & ~in_pass, ~in_pass))
    return copies


def _used_and_updated(context: RuleContext) -> Mask:
    run, usage = context.run, context.run.usage
    is_updated = usage.written_by(run.phases.of_op == OPTIMIZER)
    return run.lifetimes.is_persistent & usage.in_forward & is_updated


def _layer_arguments(context: RuleContext) -> Mask:
    run, lifetimes = context.run, context.run.lifetimes
    is_used = lifetimes.is_persistent | run.usage.in_forward
    return weight_arguments(run) & lifetimes.is_external & is_used


def _matmul_operands(context: RuleContext) -> Mask:
    run = context.run
    if (run.usage.reported_as(Category.PARAMETER) & run.usage.in_forward).any():
        return context.nothing()
    return right_operands(run) & run.lifetimes.is_preexisting


def _trained_leaves(context: RuleContext) -> Mask:
    run, labels = context.run, context.labels
    if run.usage.reported_as(Category.PARAMETER).any():
        return context.nothing()
    found = receives_gradient(run, labels, run.lifetimes.is_persistent & run.usage.in_forward)
    return found & ~data_of_layers(run, labels) if found.any() else found


def _constructed(context: RuleContext) -> Mask:
    """What a layer's constructor allocates and never frees is the layer's state. Buffers cannot be
    distinguished from weights here, and count as weights."""
    run = context.run
    is_kept: Mask = run.trace.allocations.end == NEVER
    return is_kept & run.usage.made_under(
        trace_patterns.TORCH_LAYER_SETUP, trace_patterns.LOADING_WEIGHTS
    )


def model_ops(run: RunIndex, labels: Labels) -> Mask:
    """Selects the operators outside backward and the optimizer that depend on a weight. Everything
    that those two phases allocate depends on a weight, so the search skips their operators."""
    is_outside = run.phases.forward_or_other()
    is_trained = np.isin(run.lifetimes.phase, (BACKWARD, OPTIMIZER)) | labels.of(Category.GRADIENT)
    sources = (labels.of(Category.PARAMETER) | is_trained) & run.usage.used_by(is_outside)
    return run.flow.dependents(sources, is_outside)


WEIGHT_AVERAGES = Pass(
    "weight averages",
    Traces.WITH_IDS,
    (
        Rule(
            Category.BUFFER,
            "a copy of a weight that is updated, but never used by forward",
            _averages,
        ),
    ),
)

WEIGHTS = Pass(
    "weights",
    Traces.WITH_IDS,
    (
        Rule(Category.PARAMETER, "used by forward and updated after backward", _used_and_updated),
        Rule(Category.PARAMETER, "passed to a layer as its weight or bias", _layer_arguments),
        Rule(
            Category.PARAMETER,
            "the preexisting right operand of a matrix multiplication",
            _matmul_operands,
        ),
        Rule(Category.PARAMETER, "a persistent tensor that receives a gradient", _trained_leaves),
        Rule(
            Category.PARAMETER, "created once in forward, and kept as a weight", created_in_forward
        ),
    ),
)

WEIGHTS_WITHOUT_IDS = Pass(
    "weights",
    Traces.WITHOUT_IDS,
    (Rule(Category.PARAMETER, "allocated while a module was built or moved", _constructed),),
)
