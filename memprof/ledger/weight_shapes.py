"""A model's weights, from the shapes that layers and AccumulateGrad were given."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from memprof.categories.inferred.shapes import Shaped, accumulating_ops, arguments, first_arguments
from memprof.graph.phases import FORWARD
from memprof.graph.structure import Structure
from memprof.semantics.operators import EMBEDDINGS, weight_positions
from memprof.trace import NONE
from memprof.trace.columns import least


def trained_shapes(run: Structure) -> Counter[Shaped]:
    """Of each shape, the most gradients that one backward pass stored."""
    leaves, trained = accumulating_ops(run), Counter[Shaped]()
    new_pass = np.flatnonzero(np.diff(run.phases.stretch_of_op[leaves])) + 1
    for one_pass in np.split(leaves, new_pass):
        trained |= first_arguments(run, one_pass)
    return trained


def weight_shapes(run: Structure, trained: Counter[Shaped]) -> list[tuple[Shaped, int]]:
    """Each weight and its module: what layers used, which includes frozen weights, and whatever
    else got a gradient."""
    modules: defaultdict[Shaped, list[int]] = defaultdict(list)
    embeddings = set()
    for tensor, module, is_embedding in _given_to_layers(run):
        modules[tensor].append(module)
        if is_embedding:
            embeddings.add(tensor)
    for tensor in embeddings:  # layers of its shape may be tied to it, unless each gets a gradient
        del modules[tensor][max(trained[tensor], 1) :]

    # Compiled code shows layers the weights already cast or transposed.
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


def _given_to_layers(run: Structure) -> Iterator[tuple[Shaped, int, bool]]:
    """Each weight that a module's first call used: the module, and whether it is an embedding.

    Only Python's module frames tell two layers from one layer that is called twice.
    """
    ops, calls, strings = run.trace.ops, run.trace.calls, run.strings
    first_call = least(calls.label, np.arange(len(calls)), len(strings.texts))
    is_first = np.append(first_call[calls.label] == np.arange(len(calls)), False)
    is_layer = strings.where(ops.name, weight_positions) & (run.phases.of_op == FORWARD)
    for layer in np.flatnonzero(is_layer & is_first[ops.call]).tolist():
        name, given = strings.text(ops.name[layer]) or "", arguments(run, layer)
        for position in weight_positions(name):
            if position in given:
                yield (
                    given[position],
                    int(run.places.op_module[layer]),
                    bool(EMBEDDINGS.match(name)),
                )


def _data_of_layers(run: Structure) -> Counter[Shaped]:
    def takes_data_first(name: str) -> bool:
        return min(weight_positions(name), default=0) > 0

    return first_arguments(
        run, np.flatnonzero(run.strings.where(run.trace.ops.name, takes_data_first))
    )
