"""Reads tensors from the input shapes of operators, for traces that do not record storages."""

from collections import Counter
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from memprof.graph.phases import FORWARD
from memprof.graph.run_index import RunIndex
from memprof.semantics.operators import weight_positions
from memprof.trace import Ints, RecordScope
from memprof.trace.columns import group_ids
from memprof.trace.shapes import item_size, parse_list

_LARGEST = 1 << 50


class TensorShape(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @property
    def bytes(self) -> int:
        return prod(self.shape) * item_size(self.dtype)


def arguments(run: RunIndex, op: int) -> dict[int, TensorShape]:
    """Returns an operator's tensor arguments, by position."""
    ops, text = run.trace.ops, run.strings.text
    given = zip(parse_list(text(ops.shapes[op])), parse_list(text(ops.dtypes[op])), strict=False)
    tensors = {
        position: TensorShape(tuple(shape), str(dtype))
        for position, (shape, dtype) in enumerate(given)
        if isinstance(shape, list) and all(isinstance(size, int) and size > 0 for size in shape)
    }
    return {at: tensor for at, tensor in tensors.items() if 0 < tensor.bytes < _LARGEST}


def first_arguments(run: RunIndex, rows: Ints) -> Counter[TensorShape]:
    """Counts the first tensor argument of the operators in `rows`."""
    ops, found = run.trace.ops, Counter[TensorShape]()
    group, first = group_ids(ops.shapes[rows], ops.dtypes[rows])
    for row, count in zip(rows[first].tolist(), np.bincount(group).tolist(), strict=True):
        if tensor := arguments(run, row).get(0):
            found[tensor] += count
    return found


def layer_weights(run: RunIndex, rows: Ints) -> Iterator[tuple[int, TensorShape]]:
    """Yields each forward layer among the operators in `rows`, once for each of its weights."""
    ops, strings = run.trace.ops, run.strings
    is_layer = strings.where(ops.name, weight_positions) & (run.phases.of_op == FORWARD)
    rows = rows[is_layer[rows]]
    kind, first = group_ids(ops.name[rows], ops.shapes[rows], ops.dtypes[rows])
    weights = []
    for row in rows[first].tolist():
        given, positions = arguments(run, row), weight_positions(strings.text(ops.name[row]))
        weights.append([given[at] for at in positions if at in given])
    for row, own in zip(rows.tolist(), kind.tolist(), strict=True):
        yield from ((row, tensor) for tensor in weights[own])


def has_input_shapes(run: RunIndex) -> bool:
    """Whether the operators have the shapes and dtypes of their inputs."""
    return bool((run.trace.ops.dtypes >= 0).any())


def accumulate_grad_ops(run: RunIndex) -> Ints:
    """Returns the AccumulateGrad operators that have their gradient's shape."""
    ops = run.trace.ops
    is_leaf = run.autograd.accumulates & (ops.record_scope == RecordScope.BACKWARD_FUNCTION)
    return np.flatnonzero(is_leaf & (ops.shapes >= 0) & (ops.dtypes >= 0))


def gradient_sizes(run: RunIndex) -> Ints:
    """Returns the sorted sizes in bytes of the gradients that AccumulateGrad received."""
    shapes = first_arguments(run, accumulate_grad_ops(run))
    return np.sort(np.array([each.bytes for each in shapes], np.int64))
