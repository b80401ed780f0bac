"""The pass for what the model computes."""

from memprof.graph.phases import FORWARD
from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.inference.rules.leftovers import between_passes
from memprof.inference.rules.weights import model_ops
from memprof.trace import Category, Mask, Origin


def find_activations(run: RunIndex, labels: Labels) -> Labels:
    """Weights, data and scratch have their labels, so whatever else backward will need is an
    activation, and so is whatever descends from those in a forward pass. A mask descends from
    nothing, and compiled kernels show no inputs, so one rule asks only who made a tensor."""
    flow, allocations, activation = run.flow, run.trace.allocations, Category.ACTIVATION
    in_forward, model = run.phases.of_op == FORWARD, model_ops(run, labels)
    descends = _from_data(run, labels, model) | (model & in_forward)
    has_no_maker = (run.lifetimes.phase == FORWARD) & (
        (allocations.op < 0) | (allocations.origin != Origin.REPORTED)
    )
    is_kept = flow.results_of(run.nested.keeps_graph) & run.lifetimes.outlives_span
    is_result = flow.results_of(model & ~in_forward) & ~between_passes(run)
    return (
        labels.give(activation, "recomputed in backward", flow.results_of(run.nested.recomputes))
        .give(activation, "saved for backward", run.is_saved)
        .give(activation, "computed from the data, a buffer or a weight", flow.results_of(descends))
        .give(
            activation,
            "made by a forward pass",
            flow.results_of(in_forward & ~descends) | has_no_maker,
        )
        .give(activation, "kept by the graph of a double backward", is_kept)
        .give(activation, "computed from the model's results", is_result)
    )


def _from_data(run: RunIndex, labels: Labels, model: Mask) -> Mask:
    """The operators that descend from the data or a buffer, and in turn serve the model."""
    prepares = run.phases.forward_or_other() & ~model
    sources = labels.of(Category.INPUT, Category.BUFFER)
    descends: Mask = run.flow.dependents(sources, prepares)
    is_ahead = descends & (run.phases.of_op != FORWARD)
    if is_ahead.any():
        descends = descends & (~is_ahead | run.flow.upstream(model, descends))
    return descends
