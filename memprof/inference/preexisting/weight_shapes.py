"""Finds a model's weights in the input shapes of layers and of AccumulateGrad."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from memprof.graph.matching import ops_named
from memprof.graph.phases import BACKWARD, FORWARD
from memprof.graph.run_index import RunIndex
from memprof.inference.input_shapes import (
    TensorShape,
    accumulate_grad_ops,
    first_arguments,
    has_input_shapes,
    layer_weights,
)
from memprof.inference.preexisting.layer_calls import distinct_layer_weights
from memprof.semantics.operators import ADD_IN_PLACE, ADDS, EMBEDDINGS, SELECTS, weight_positions
from memprof.trace import NONE, Ints, pick


class WeightShapes(NamedTuple):
    weights: list[tuple[TensorShape, int]]  # each with its module
    trained: Counter[TensorShape]  # the most gradients that one backward pass stored
    accumulated: Counter[TensorShape]  # the gradients that the first pass added to earlier ones
    tied_bytes: int  # see `PreexistingEstimate` for these two
    is_confirmed: bool


def find_weight_shapes(run: RunIndex) -> WeightShapes:
    if not has_input_shapes(run):
        return WeightShapes([], Counter(), Counter(), 0, is_confirmed=True)
    phases, given = run.phases, list(distinct_layer_weights(run))
    trained = _most_in_a_pass(run, accumulate_grad_ops(run))
    # In the first backward pass, AccumulateGrad can add only to a preexisting gradient.
    in_first_pass = np.isin(phases.span_of_op, np.flatnonzero(phases.spans.name == BACKWARD)[:1])
    adds = run.autograd.accumulates & ops_named(run.trace, ADD_IN_PLACE) & in_first_pass

    is_embedding, uses = ops_named(run.trace, EMBEDDINGS), Counter(each for _, each in given)
    tied = (each for op, each in given if is_embedding[op] and uses[each] > max(trained[each], 1))
    # Stacks, gradients or a second iteration show that a layer's arguments are distinct weights.
    is_confirmed = bool(len(run.trace.calls)) or phases.trains()
    every_use = layer_weights(run, np.arange(len(run.trace.ops)))
    return WeightShapes(
        weights=_weights(run, given, trained),
        trained=trained,
        accumulated=first_arguments(run, np.flatnonzero(adds)),
        tied_bytes=max((each.bytes for each in tied), default=0),
        is_confirmed=is_confirmed or sum(1 for _ in every_use) > len(given),
    )


def _most_in_a_pass(run: RunIndex, ops: Ints) -> Counter[TensorShape]:
    most = Counter[TensorShape]()
    for one_pass in np.split(ops, np.flatnonzero(np.diff(run.phases.span_of_op[ops])) + 1):
        most |= first_arguments(run, one_pass)
    return most


def _weights(
    run: RunIndex, given: list[tuple[int, TensorShape]], trained: Counter[TensorShape]
) -> list[tuple[TensorShape, int]]:
    """Returns each weight with its module: the weights that layers received, frozen ones included,
    and any other tensor that received a gradient."""
    modules: defaultdict[TensorShape, list[int]] = defaultdict(list)
    embeddings, is_embedding = Counter[TensorShape](), ops_named(run.trace, EMBEDDINGS)
    for op, tensor in given:
        modules[tensor].append(int(run.places.op_module[op]))
        embeddings[tensor] += bool(is_embedding[op])
    for tensor, count in (+embeddings).items():
        # A single layer with an embedding's shape is tied to it, unless each gets a gradient.
        # Several such layers are ordinary layers of the model's blocks.
        layers = len(modules[tensor]) - count
        del modules[tensor][max(trained[tensor], 1 + layers * (layers > 1)) :]
    used = Counter({tensor: len(own) for tensor, own in modules.items()})
    for tensor, count in (+_repeated_uses(run, trained, used)).items():
        del modules[tensor][-count:]

    # In compiled code, layers receive weights that are already cast or transposed.
    copied = {shape for tensor in trained for shape in (tensor.shape, tensor.shape[::-1])}
    weights = {
        tensor: own
        for tensor, own in modules.items()
        if tensor in trained or tensor.shape not in copied
    }
    # Data can be a leaf too, as the input of a reentrant checkpoint is.
    data = _data_of_layers(run) if modules else Counter()
    for tensor, count in trained.items():
        if tensor not in data:
            own = weights.setdefault(tensor, [])
            own += [NONE] * (count - len(own))
    return [(tensor, module) for tensor, own in weights.items() for module in own]


def _repeated_uses(
    run: RunIndex, trained: Counter[TensorShape], used: Counter[TensorShape]
) -> Counter[TensorShape]:
    """Counts, for each shape, the uses of a trained weight that is already counted. Such a use is a
    slice of the weight, or a second use, for which the engine sums two gradients."""
    ops, phases = run.trace.ops, run.phases
    selections = np.flatnonzero(ops_named(run.trace, SELECTS) & (phases.of_op == FORWARD))
    sliced_shapes = [each.shape for each in first_arguments(run, selections) if each in trained]
    is_sum = ops_named(run.trace, ADDS) & pick(run.autograd.is_engine, ops.parent, False)
    sums = Counter[tuple[int, ...]]()
    for tensor, count in _most_in_a_pass(run, np.flatnonzero(is_sum)).items():
        sums[tensor.shape] += count
    again = Counter[TensorShape]()
    for tensor, count in (used - trained).items():
        if any(_is_slice(tensor.shape, whole) for whole in sliced_shapes):
            again[tensor] = count
        elif tensor in trained:
            again[tensor] = min(count, sums[tensor.shape])
    return again


def _is_slice(part: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    if len(part) != len(whole):  # one of several stacked weights
        return part == whole[1:]
    return part != whole and all(a <= b for a, b in zip(part, whole, strict=True))


def _data_of_layers(run: RunIndex) -> Counter[TensorShape]:
    def takes_data_first(name: str) -> bool:
        return min(weight_positions(name), default=0) > 0

    return first_arguments(
        run, np.flatnonzero(run.strings.where(run.trace.ops.name, takes_data_first))
    )
