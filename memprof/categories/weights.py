"""The passes for weights that no one has stated, and for copies that only pass for weights."""

import numpy as np

from memprof.categories.labels import Labels
from memprof.categories.statements import stated_gradients
from memprof.graph.flow import id_of
from memprof.graph.matching import in_scope, ops_named
from memprof.graph.phases import BACKWARD, FORWARD, OPTIMIZER
from memprof.graph.structure import Structure
from memprof.semantics import operators, optimizers
from memprof.trace import Category, Mask, pick
from memprof.trace.columns import group_ids, marked
from memprof.trace.shapes import is_floating


def find_averages(run: Structure, labels: Labels) -> Labels:
    """A running average of the weights is a copy of the model, and so is stated to be parameters.
    The graph tells it apart: weights flow into it, and it flows into nothing. A master copy in
    higher precision is never run either, but flows back into the weights."""
    trace, usage, flow, size = run.trace, run.usage, run.flow, run.trace.allocations.bytes
    in_pass = run.phases.runs_model | (run.phases.of_op == BACKWARD)
    in_step = in_scope(trace, optimizers.STEP, trace.ops.start)
    weights = run.lives.is_lasting & usage.used_by(in_pass)
    copies = run.lives.is_lasting & ~usage.used_by(in_pass | in_step) & ~stated_gradients(run)
    copies &= usage.written_by(np.cumsum(in_pass) > 0) & np.isin(size, size[weights])
    if copies.any():
        updates = marked(
            trace.uses.op[weights[trace.uses.allocation] & (trace.uses.writes > 0)], len(in_pass)
        )
        copies &= usage.written_by(flow.dependents(weights))
        copies &= ~flow.inputs_of(flow.upstream(updates & ~in_pass, ~in_pass))
    return labels.give(Category.BUFFER, "a copy of a weight that is updated but never run", copies)


def find_weights(run: Structure, labels: Labels) -> Labels:
    """A weight outlasts the passes that run it, as a data set does. What sets it apart is that it
    is trained, or stands where a layer takes its weight. Where modules or optimizers list their
    weights, the weaker signs are more likely to point at data, and are not used."""
    lives, usage, weight = run.lives, run.usage, Category.PARAMETER
    is_listed = usage.stated(weight)
    is_run = lives.is_lasting & usage.in_forward
    is_updated = usage.written_by(run.phases.of_op == OPTIMIZER)
    is_argument = _weight_arguments(run) & lives.is_given & (lives.is_lasting | usage.in_forward)
    is_operand = _right_operands(run) & lives.is_old & ~(is_listed & usage.in_forward).any()
    labels = (
        labels.give(weight, "run by forward and updated after backward", is_run & is_updated)
        .give(weight, "given to a layer as its weight or bias", is_argument)
        .give(weight, "the lasting right side of a matrix product", is_operand)
    )
    is_leaf = _trained(run, labels, is_run & ~is_listed.any())
    labels = labels.give(weight, "a lasting tensor that receives a gradient", is_leaf)
    return labels.give(
        weight,
        "made in forward from no other tensor, and kept as a weight",
        _made_late(run, labels),
    )


def model_ops(run: Structure, labels: Labels) -> Mask:
    """The operators outside backward and the optimizer that depend on a weight. Whatever those two
    make does, so the search need not go through them."""
    is_outside = run.phases.is_outside_training()
    is_trained = np.isin(run.lives.phase, (BACKWARD, OPTIMIZER)) | labels.of(Category.GRADIENT)
    sources = (labels.of(Category.PARAMETER) | is_trained) & run.usage.used_by(is_outside)
    return run.flow.dependents(sources, is_outside)


def _weight_arguments(run: Structure) -> Mask:
    """Finds the weights of a module that is never called, and those of fused or compiled code."""
    is_layer = ~ops_named(run.trace, operators.WEIGHTED)[run.trace.uses.op]
    return run.usage.used_in(run.usage.as_argument(operators.WEIGHT_ARGUMENTS) & is_layer)


def _right_operands(run: Structure) -> Mask:
    """The `w` of `h @ w`, and never an `h`."""
    trace, uses = run.trace, run.trace.uses
    in_product = (ops_named(trace, operators.PRODUCTS) & run.phases.is_outside_training())[uses.op]
    # addmm takes a bias, the data and a weight.
    is_right = (uses.position == 1) != ops_named(trace, operators.ADDMM)[uses.op]
    is_weight = in_product & is_right & trace.strings.where(uses.dtype, is_floating)
    return run.usage.used_in(is_weight) & ~run.usage.used_in(in_product & ~is_right)


def _trained(run: Structure, labels: Labels, candidates: Mask) -> Mask:
    """The candidates that receive a gradient, but not as the data that a layer is given."""
    if not (candidates & labels.missing).any():
        return candidates & labels.missing
    weights, uses = labels.of(Category.PARAMETER), run.trace.uses
    leaves = np.array([id_of(leaf.tensor) for leaf in run.leaves(candidates | weights)], np.int64)
    is_data = run.usage.used_in((uses.position == 0) & run.flow.readers_of(weights)[uses.op])
    return marked(leaves, len(candidates)) & candidates & ~is_data


def _made_late(run: Structure, labels: Labels) -> Mask:
    """A lazy module makes its weight in its first call, after the profiler has listed its
    parameters. A cast, a dequantized weight or a cache is computed from other tensors, and a
    constant or noise is made again by the same line in each pass."""
    trace, lives, usage, flow = run.trace, run.lives, run.usage, run.flow
    made: Mask = labels.missing & (lives.phase == FORWARD) & usage.in_forward
    made &= ~usage.made_by(run.autograd.makes_node) & ~usage.stated(Category.ACTIVATION)
    if not (made & lives.is_open).any():
        return made & lives.is_open
    takes_values = run.phases.is_outside_training() & ~ops_named(trace, operators.TAKES_SHAPE_ONLY)
    computes = flow.dependents((lives.is_given & ~made) | ~labels.missing, takes_values)
    made &= ~flow.results_of(computes) & ~usage.written_by(computes & run.phases.runs_model)
    weights = made & (_weight_arguments(run) | _right_operands(run) | _trained(run, labels, made))
    site, first = group_ids(trace.allocations.frame, pick(trace.ops.name, trace.allocations.op))
    is_renewed = marked(site[weights & ~lives.is_open], len(first))[site]
    found: Mask = weights & ~is_renewed
    return found
