"""The tensors that operators' input shapes tell of, where storages are not recorded."""

import re
from collections import Counter
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from memprof.categories.facts import Facts
from memprof.graph.phases import FORWARD
from memprof.trace import Ints, RecordScope, Strings
from memprof.trace.columns import group_ids, least
from memprof.trace.shapes import item_size, parse_list

# Which arguments of a layer's operator are weights.
_WEIGHTS = (
    (re.compile(r"aten::(linear|conv\w+|(batch|instance)_norm)$"), (1, 2)),
    (re.compile(r"aten::(layer|group|rms)_norm$"), (2, 3)),
    (re.compile(r"aten::embedding(_bag)?$"), (0,)),
    (re.compile(r"aten::addmm$"), (0, 2)),
    (re.compile(r"aten::_transformer_encoder_layer_fwd$"), (*range(3, 7), *range(10, 18))),
    (re.compile(r"aten::_native_multi_head_attention$"), (5, 6, 7, 8)),
)
_LARGEST = 1 << 50


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @property
    def bytes(self) -> int:
        return prod(self.shape) * item_size(self.dtype)


def arguments(strings: Strings, shapes: int, dtypes: int) -> dict[int, Tensor]:
    """An operator's tensors, by position."""
    given = zip(parse_list(strings.text(shapes)), parse_list(strings.text(dtypes)), strict=False)
    tensors = {
        position: Tensor(tuple(shape), str(dtype))
        for position, (shape, dtype) in enumerate(given)
        if isinstance(shape, list) and all(isinstance(size, int) and size > 0 for size in shape)
    }
    return {at: tensor for at, tensor in tensors.items() if 0 < tensor.bytes < _LARGEST}


def leaf_ops(facts: Facts) -> Ints:
    ops = facts.ops
    is_leaf = facts.autograd.accumulates & (ops.record_scope == RecordScope.BACKWARD_FUNCTION)
    return np.flatnonzero(is_leaf & (ops.shapes >= 0) & (ops.dtypes >= 0))


def leaf_sizes(facts: Facts) -> Ints:
    tensors = first_arguments(facts, leaf_ops(facts))
    return np.array([tensor.bytes for tensor in tensors], np.int64)


def first_arguments(facts: Facts, rows: Ints) -> Counter[Tensor]:
    ops, found = facts.ops, Counter[Tensor]()
    group, first = group_ids(ops.shapes[rows], ops.dtypes[rows])
    for row, count in zip(rows[first].tolist(), np.bincount(group).tolist(), strict=True):
        if tensor := arguments(facts.strings, ops.shapes[row], ops.dtypes[row]).get(0):
            found[tensor] += count
    return found


def weight_positions(name: str | None) -> tuple[int, ...]:
    return next((at for pattern, at in _WEIGHTS if pattern.match(name or "")), ())


def layer_weights(facts: Facts) -> Iterator[tuple[Tensor, int, bool]]:
    """Each weight that a module's first call used: the module, and whether it is an embedding.

    Only Python's module frames tell two layers from one layer that is called twice.
    """
    ops, calls, strings = facts.ops, facts.trace.calls, facts.strings
    first_call = least(calls.label, np.arange(len(calls)), len(strings.texts))
    is_first = np.append(first_call[calls.label] == np.arange(len(calls)), False)
    is_layer = strings.where(ops.name, weight_positions) & (facts.phases.of_op == FORWARD)
    for row in np.flatnonzero(is_layer & is_first[ops.call]).tolist():
        name = strings.text(ops.name[row]) or ""
        given = arguments(strings, ops.shapes[row], ops.dtypes[row])
        module = int(facts.structure.places.op_module[row])
        for position in weight_positions(name):
            if position in given:
                yield given[position], module, "embedding" in name
