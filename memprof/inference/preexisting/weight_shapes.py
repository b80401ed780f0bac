"""A model's weights, from the shapes that layers and AccumulateGrad were given."""

from collections import Counter, defaultdict

import numpy as np

from memprof.graph.matching import ops_named
from memprof.graph.phases import FORWARD
from memprof.graph.run_index import RunIndex
from memprof.inference.preexisting.layer_calls import given_to_layers
from memprof.inference.rules.without_ids.shapes import Shaped, accumulating_ops, first_arguments
from memprof.semantics.operators import ADDS, EMBEDDINGS, SELECTS, weight_positions
from memprof.trace import NONE, Ints, pick


def trained_shapes(run: RunIndex) -> Counter[Shaped]:
    """Of each shape, the most gradients that one backward pass stored."""
    return _most_in_a_pass(run, accumulating_ops(run))


def _most_in_a_pass(run: RunIndex, ops: Ints) -> Counter[Shaped]:
    most = Counter[Shaped]()
    for one_pass in np.split(ops, np.flatnonzero(np.diff(run.phases.span_of_op[ops])) + 1):
        most |= first_arguments(run, one_pass)
    return most


def weight_shapes(run: RunIndex, trained: Counter[Shaped]) -> list[tuple[Shaped, int]]:
    """Each weight and its module: what layers used, which includes frozen weights, and whatever
    else got a gradient."""
    modules: defaultdict[Shaped, list[int]] = defaultdict(list)
    embeddings, is_embedding = Counter[Shaped](), ops_named(run.trace, EMBEDDINGS)
    for op, tensor in given_to_layers(run):
        modules[tensor].append(int(run.places.op_module[op]))
        embeddings[tensor] += bool(is_embedding[op])
    for tensor, count in (+embeddings).items():
        # One layer of its shape is tied to it, unless each gets a gradient. Many are its blocks'.
        layers = len(modules[tensor]) - count
        del modules[tensor][max(trained[tensor], 1 + layers * (layers > 1)) :]
    used = Counter({tensor: len(own) for tensor, own in modules.items()})
    for tensor, count in (+_used_again(run, trained, used)).items():
        del modules[tensor][-count:]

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


def tied_bytes(run: RunIndex) -> int:
    """Of the largest embedding that a layer is taken to share."""
    given, trained = list(given_to_layers(run)), trained_shapes(run)
    is_embedding = ops_named(run.trace, EMBEDDINGS)
    tables = {each for op, each in given if is_embedding[op]}
    uses = Counter(each for _, each in given)
    return max((each.bytes for each in tables if uses[each] > max(trained[each], 1)), default=0)


def _used_again(run: RunIndex, trained: Counter[Shaped], used: Counter[Shaped]) -> Counter[Shaped]:
    """How many of the uses of each shape were of a trained weight that is counted already: a slice
    of it, or a second use, for which the engine adds two gradients up."""
    ops, phases = run.trace.ops, run.phases
    cuts = np.flatnonzero(ops_named(run.trace, SELECTS) & (phases.of_op == FORWARD))
    wholes = [each.shape for each in first_arguments(run, cuts) if each in trained]
    is_sum = ops_named(run.trace, ADDS) & pick(run.autograd.is_engine, ops.parent, False)
    sums = Counter[tuple[int, ...]]()
    for tensor, count in _most_in_a_pass(run, np.flatnonzero(is_sum)).items():
        sums[tensor.shape] += count
    again = Counter[Shaped]()
    for tensor, count in (used - trained).items():
        if any(_is_slice(tensor.shape, whole) for whole in wholes):
            again[tensor] = count
        elif tensor in trained:
            again[tensor] = min(count, sums[tensor.shape])
    return again


def _is_slice(part: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    if len(part) != len(whole):  # one of several that are stacked
        return part == whole[1:]
    return part != whole and all(a <= b for a, b in zip(part, whole, strict=True))


def _data_of_layers(run: RunIndex) -> Counter[Shaped]:
    def takes_data_first(name: str) -> bool:
        return min(weight_positions(name), default=0) > 0

    return first_arguments(
        run, np.flatnonzero(run.strings.where(run.trace.ops.name, takes_data_first))
    )
