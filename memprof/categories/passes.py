"""The passes, in order. Each takes the labels so far and gives more, and no label is taken back.

So surer evidence goes first: what was stated, then the state that lasts from step to step, then
the data. What a step makes and frees again is whatever remains.
"""

from collections.abc import Callable

from memprof.categories import (
    activations,
    data,
    exchange,
    gradients,
    inferred,
    leftovers,
    optimizer_state,
    scratch,
    sizes,
    statements,
    weights,
)
from memprof.categories.labels import Labels
from memprof.graph.structure import Structure

Pass = Callable[[Structure, Labels], Labels]

OVER_THE_GRAPH: tuple[Pass, ...] = (
    exchange.find_communication,
    weights.find_averages,
    statements.take_statements,
    gradients.find_gradients,
    weights.find_weights,
    optimizer_state.find_optimizer_state,
    sizes.match_sizes,
    data.find_data,
    scratch.find_scratch,
    activations.find_activations,
    leftovers.label_the_rest,
)
WITHOUT_TENSOR_IDS: tuple[Pass, ...] = (
    exchange.find_communication,
    statements.take_statements,
    inferred.infer_gradients,
    inferred.infer_state,
    sizes.match_sizes,
    inferred.infer_data,
    scratch.find_scratch,
    inferred.infer_activations,
    leftovers.label_the_rest,
)


def label(run: Structure) -> Labels:
    labels = Labels.none(len(run.trace.allocations))
    for each in OVER_THE_GRAPH if run.has_flow else WITHOUT_TENSOR_IDS:
        labels = each(run, labels)
    return labels
