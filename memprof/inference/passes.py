"""The passes, in order. Each takes the labels so far and gives more, and no label is taken back.

So surer evidence goes first: what was stated, then the state that lasts from step to step, then
the data. What a step makes and frees again is whatever remains.
"""

from collections.abc import Callable

from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.inference.rules import (
    activations,
    communication,
    data,
    failed,
    gradients,
    leftovers,
    moves,
    optimizer_state,
    scratch,
    sizes,
    statements,
    weights,
    without_ids,
)

Pass = Callable[[RunIndex, Labels], Labels]

OVER_THE_GRAPH: tuple[Pass, ...] = (
    communication.find_communication,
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
    communication.find_communication,
    statements.take_statements,
    without_ids.infer_workspaces,
    without_ids.infer_moved_weights,
    failed.find_unfinished,
    without_ids.infer_accumulated,
    without_ids.infer_gradients,
    without_ids.infer_state,
    sizes.match_sizes,
    sizes.match_wider_sizes,
    without_ids.infer_layers,
    without_ids.infer_by_stacks,
    without_ids.infer_data,
    scratch.find_scratch,
    without_ids.infer_activations,
    failed.find_last_activations,
    leftovers.label_the_rest,
)


def label(run: RunIndex) -> Labels:
    labels = Labels.none(len(run.trace.allocations))
    for each in OVER_THE_GRAPH if run.has_flow else WITHOUT_TENSOR_IDS:
        labels = each(run, labels)
    return labels
