"""The weights that layers were given, with each layer once however often it ran."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from memprof.graph.matching import ops_named
from memprof.graph.run_index import RunIndex
from memprof.inference.rules.without_ids.shapes import Shaped, layer_weights
from memprof.semantics.operators import EMBEDDINGS
from memprof.trace import Ints, Mask
from memprof.trace.columns import group_ids, mask_of, run_starts, scatter_max, scatter_min

_LONGEST_BLOCK = 64  # operators with weights, in a part of a model that is repeated


def given_to_layers(run: RunIndex) -> Iterator[tuple[int, Shaped]]:
    """Each weight, with its operator. Python's module frames tell two layers from one that is
    called twice. Without them, the order of the layers has to."""
    ops, calls = run.trace.ops, run.trace.calls
    if not len(calls):
        return _in_one_turn(run)
    first_call = scatter_min(calls.label, np.arange(len(calls)), len(run.strings.texts))
    is_first = np.append(first_call[calls.label] == np.arange(len(calls)), False)
    return layer_weights(run, np.flatnonzero(is_first[ops.call]))


def is_unconfirmed(run: RunIndex) -> bool:
    """Neither stacks, gradients nor a second turn say that the layers' arguments are weights, and
    whose. That is too little to raise a peak that no allocator's total bounds."""
    if len(run.trace.calls) or run.phases.trains():
        return False
    every = layer_weights(run, np.arange(len(run.trace.ops)))
    return sum(1 for _ in every) == sum(1 for _ in given_to_layers(run))


def _in_one_turn(run: RunIndex) -> Iterator[tuple[int, Shaped]]:
    """Of each shape, as many as any one turn of the model has."""
    given = list(layer_weights(run, np.arange(len(run.trace.ops))))
    if not given:
        return
    op = np.array([row for row, _ in given], np.int64)
    numbers: dict[Shaped, int] = {}
    shape = np.array([numbers.setdefault(tensor, len(numbers)) for _, tensor in given], np.int64)
    kind, _ = group_ids(run.trace.ops.name[op], shape)
    is_embedding = ops_named(run.trace, EMBEDDINGS)[op]
    edges = [*np.flatnonzero(run_starts(run.phases.span_of_op[op])).tolist(), len(op)]
    most = Counter[Shaped]()
    for first, stop in pairwise(edges):
        seen = Counter[Shaped]()
        for at in first + _last_turn(kind[first:stop], is_embedding[first:stop]):
            seen[tensor := given[at][1]] += 1
            if seen[tensor] > most[tensor]:
                most[tensor] += 1
                yield given[at]


def _last_turn(kind: Ints, is_embedding: Mask) -> Ints:
    """A model's blocks are alike, but its ends are not. So it has started again where an embedding
    comes again, or its rarest layer, or one that is further from its like than blocks are long."""
    kept = np.arange(len(kind))
    while True:
        own, count = kind[kept], np.bincount(kind[kept])
        order = np.argsort(own, kind="stable")
        again = ~run_starts(own[order])[1:]
        nearest = scatter_min(own[order][1:][again], np.diff(order)[again], len(count), 0)
        is_end = mask_of(own[is_embedding[kept]], len(count)) | (nearest > _LONGEST_BLOCK)
        is_end |= count == count[count > 0].min()
        first, last = (
            each(own, np.arange(len(own)), len(count)) for each in (scatter_min, scatter_max)
        )
        span = np.where(is_end & (count > 1), last - first, 0)
        if not span.any():
            return kept
        kept = np.delete(kept, np.arange(first[span.argmax()], last[span.argmax()]))
