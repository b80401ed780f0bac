"""The passes for weights that no one has stated, and for copies that only pass for weights."""

import numpy as np

from memprof.graph.matching import in_scope
from memprof.graph.phases import BACKWARD, OPTIMIZER
from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.inference.rules.late_weights import made_late
from memprof.inference.rules.statements import stated_gradients
from memprof.inference.rules.weight_signs import (
    data_of_layers,
    receives_gradient,
    right_operands,
    weight_arguments,
)
from memprof.semantics import optimizers
from memprof.trace import Category, Mask
from memprof.trace.columns import mask_of


def find_averages(run: RunIndex, labels: Labels) -> Labels:
    """A running average of the weights is a copy of the model, and so is stated to be parameters.
    The graph tells it apart: weights flow into it, and it flows into nothing. A master copy in
    higher precision is never run either, but flows back into the weights."""
    trace, usage, flow, size = run.trace, run.usage, run.flow, run.trace.allocations.bytes
    in_pass = run.phases.runs_model | (run.phases.of_op == BACKWARD)
    in_step = in_scope(trace, optimizers.STEP, trace.ops.start)
    weights = run.lifetimes.is_persistent & usage.used_by(in_pass)
    copies = (
        run.lifetimes.is_persistent & ~usage.used_by(in_pass | in_step) & ~stated_gradients(run)
    )
    copies &= usage.written_by(np.cumsum(in_pass) > 0) & np.isin(size, size[weights])
    if copies.any():
        updates = mask_of(
            trace.uses.op[weights[trace.uses.allocation] & (trace.uses.writes > 0)], len(in_pass)
        )
        copies &= usage.written_by(flow.dependents(weights))
        copies &= ~flow.inputs_of(flow.upstream(updates & ~in_pass, ~in_pass))
    return labels.give(Category.BUFFER, "a copy of a weight that is updated but never run", copies)


def find_weights(run: RunIndex, labels: Labels) -> Labels:
    """A weight outlasts the passes that run it, as a data set does. What sets it apart is that it
    is trained, or stands where a layer takes its weight. Where modules or optimizers list their
    weights, the weaker signs are more likely to point at data, and are not used."""
    lifetimes, usage, weight = run.lifetimes, run.usage, Category.PARAMETER
    is_listed = usage.stated(weight)
    is_run = lifetimes.is_persistent & usage.in_forward
    is_updated = usage.written_by(run.phases.of_op == OPTIMIZER)
    is_argument = (
        weight_arguments(run) & lifetimes.is_given & (lifetimes.is_persistent | usage.in_forward)
    )
    is_operand = (
        right_operands(run) & lifetimes.is_preexisting & ~(is_listed & usage.in_forward).any()
    )
    labels = (
        labels.give(weight, "run by forward and updated after backward", is_run & is_updated)
        .give(weight, "given to a layer as its weight or bias", is_argument)
        .give(weight, "the lasting right side of a matrix product", is_operand)
    )
    is_leaf = receives_gradient(run, labels, is_run & ~is_listed.any())
    if is_leaf.any():
        is_leaf &= ~data_of_layers(run, labels)
    labels = labels.give(weight, "a lasting tensor that receives a gradient", is_leaf)
    return labels.give(weight, "made once in forward, and kept as a weight", made_late(run, labels))


def model_ops(run: RunIndex, labels: Labels) -> Mask:
    """The operators outside backward and the optimizer that depend on a weight. Whatever those two
    make does, so the search need not go through them."""
    is_outside = run.phases.forward_or_other()
    is_trained = np.isin(run.lifetimes.phase, (BACKWARD, OPTIMIZER)) | labels.of(Category.GRADIENT)
    sources = (labels.of(Category.PARAMETER) | is_trained) & run.usage.used_by(is_outside)
    return run.flow.dependents(sources, is_outside)
