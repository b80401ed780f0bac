"""Weights that are moved or copied during the run, by stacks and by shapes."""

import numpy as np

from memprof.graph.matching import ops_named
from memprof.graph.phases import OPTIMIZER, OTHER
from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.inference.rules.moves import moved_by_a_module
from memprof.inference.rules.without_ids.shapes import arguments, layer_weights
from memprof.semantics import marks, operators
from memprof.trace import NEVER, Category, Mask, pick
from memprof.trace.columns import group_ids
from memprof.trace.shapes import BLOCK_UNIT


def infer_moved_weights(run: RunIndex, labels: Labels) -> Labels:
    """Whatever a module moves is a weight, even if it is soon moved back."""
    is_loaded = run.usage.made_under(*marks.MAKING_WEIGHTS)
    is_loaded &= (run.trace.allocations.end == NEVER) & ~run.usage.made_under(marks.MODULE_CODE)
    is_copy, following = _copied(run), np.append(run.phases.spans.name[1:], OTHER)
    is_for_update = (run.lifetimes.phase == OTHER) & (
        pick(following, run.lifetimes.span) == OPTIMIZER
    )
    weight, is_moved = Category.PARAMETER, moved_by_a_module(run) | is_loaded
    return (
        labels.give(weight, "made as a module was built or moved", is_moved)
        .give(weight, "a copy of a tensor shaped like a weight", is_copy & ~is_for_update)
        .give(Category.OPTIMIZER_STATE, "shaped like a weight, and copied for an update", is_copy)
    )


def _copied(run: RunIndex) -> Mask:
    """A `to` on an accelerator whose result is no smaller than its input is no cast."""
    ops, made = run.trace.ops, run.trace.allocations
    moves = ops_named(run.trace, operators.CASTS) & (ops.dtypes >= 0)
    rows = np.flatnonzero(moves & run.phases.forward_or_other())
    size = np.zeros(len(ops), np.int64)
    if len(rows):
        weights = {tensor for _, tensor in layer_weights(run, np.arange(len(ops)))}
        kind, first = group_ids(ops.shapes[rows], ops.dtypes[rows])
        given = [arguments(run, row).get(0) for row in rows[first].tolist()]
        size[rows] = np.array([each.bytes if each and each in weights else 0 for each in given])[
            kind
        ]
    size = pick(size, made.op, 0)
    is_same_type = (size <= made.bytes) & (made.bytes < np.maximum(2 * size, size + BLOCK_UNIT))
    found: Mask = (size > 0) & is_same_type & ~run.lifetimes.on_cpu & ~run.lifetimes.is_scratch
    return found
