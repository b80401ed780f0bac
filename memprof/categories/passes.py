"""The passes, in order. Each takes the labels so far and gives more, and no label is taken back.

So surer evidence goes first: what was stated, then the state that lasts from step to step, then
the data. What a step makes and frees again is whatever remains.
"""

from collections.abc import Callable

from memprof.categories import (
    activations,
    data,
    exchange,
    failed,
    gradients,
    inferred,
    leftovers,
    moves,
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
    failed.find_unfinished,
    gradients.find_gradients,
    weights.find_weights,
    moves.find_moved_weights,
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
    inferred.infer_workspaces,
    inferred.infer_moved_weights,
    failed.find_unfinished,
    inferred.infer_accumulated,
    inferred.infer_gradients,
    inferred.infer_state,
    sizes.match_sizes,
    sizes.match_wider_sizes,
    inferred.infer_layers,
    inferred.infer_by_stacks,
    inferred.infer_data,
    scratch.find_scratch,
    inferred.infer_activations,
    failed.find_last_activations,
    leftovers.label_the_rest,
)
# Labels decide which rows are inferred and predicted, so a pass applies from its edition on.
_FIRST_EDITION: dict[Pass, int] = {
    failed.find_unfinished: 4,
    failed.find_last_activations: 4,
    moves.find_moved_weights: 4,
    inferred.infer_workspaces: 4,
    inferred.infer_moved_weights: 4,
    inferred.infer_accumulated: 4,
    sizes.match_wider_sizes: 4,
    inferred.infer_layers: 4,
    inferred.infer_by_stacks: 4,
}


def label(run: Structure) -> Labels:
    labels = Labels.none(len(run.trace.allocations))
    for each in OVER_THE_GRAPH if run.has_flow else WITHOUT_TENSOR_IDS:
        if run.trace.edition >= _FIRST_EDITION.get(each, 1):
            labels = each(run, labels)
    return labels
