"""Lists the weights that layers received, counting each layer once however often it ran."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from memprof.graph.matching import ops_named
from memprof.graph.run_index import RunIndex
from memprof.inference.input_shapes import TensorShape, layer_weights
from memprof.semantics.operators import EMBEDDINGS
from memprof.trace import Ints, Mask
from memprof.trace.columns import group_ids, mask_of, run_starts, scatter_max, scatter_min

_MAX_BLOCK_LENGTH = 64  # the most operators with weights in one repeated block of a model


def distinct_layer_weights(run: RunIndex) -> Iterator[tuple[int, TensorShape]]:
    """Yields each weight with its operator. Module frames distinguish two layers from one layer
    that is called twice. Without those frames, the order of the layers decides."""
    ops, calls = run.trace.ops, run.trace.calls
    if not len(calls):
        return _in_one_iteration(run)
    first_call = scatter_min(calls.label, np.arange(len(calls)), len(run.strings.texts))
    is_first = np.append(first_call[calls.label] == np.arange(len(calls)), False)
    return layer_weights(run, np.flatnonzero(is_first[ops.call]))


def _in_one_iteration(run: RunIndex) -> Iterator[tuple[int, TensorShape]]:
    """Yields as many weights of each shape as any single iteration of the model uses."""
    given = list(layer_weights(run, np.arange(len(run.trace.ops))))
    if not given:
        return
    op = np.array([row for row, _ in given], np.int64)
    numbers: dict[TensorShape, int] = {}
    shape = np.array([numbers.setdefault(tensor, len(numbers)) for _, tensor in given], np.int64)
    kind, _ = group_ids(run.trace.ops.name[op], shape)
    is_embedding = ops_named(run.trace, EMBEDDINGS)[op]
    edges = [*np.flatnonzero(run_starts(run.phases.span_of_op[op])).tolist(), len(op)]
    most = Counter[TensorShape]()
    for first, stop in pairwise(edges):
        seen = Counter[TensorShape]()
        for at in first + _last_iteration(kind[first:stop], is_embedding[first:stop]):
            seen[tensor := given[at][1]] += 1
            if seen[tensor] > most[tensor]:
                most[tensor] += 1
                yield given[at]


def _last_iteration(kind: Ints, is_embedding: Mask) -> Ints:
    """Returns the positions of the layers that remain once earlier iterations are removed.

    A model's blocks are alike, but its first and last layers are not. So a new iteration starts
    where an embedding recurs, or the rarest layer, or a layer whose occurrences are further apart
    than a block is long.
    """
    kept = np.arange(len(kind))
    while True:
        own, count = kind[kept], np.bincount(kind[kept])
        order = np.argsort(own, kind="stable")
        again = ~run_starts(own[order])[1:]
        nearest = scatter_min(own[order][1:][again], np.diff(order)[again], len(count), 0)
        is_end = mask_of(own[is_embedding[kept]], len(count)) | (nearest > _MAX_BLOCK_LENGTH)
        is_end |= count == count[count > 0].min()
        first, last = (
            each(own, np.arange(len(own)), len(count)) for each in (scatter_min, scatter_max)
        )
        span = np.where(is_end & (count > 1), last - first, 0)
        if not span.any():
            return kept
        kept = np.delete(kept, np.arange(first[span.argmax()], last[span.argmax()]))
