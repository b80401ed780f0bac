"""The pass for weights that are moved or copied during the run."""

import networkx as nx
import numpy as np

from memprof.graph.matching import ops_named
from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.inference.rules.weight_signs import weight_arguments
from memprof.semantics import marks, operators
from memprof.trace import Category, Ints, Mask, pick
from memprof.trace.columns import mask_of, scatter_min
from memprof.trace.nesting import nearest


def find_moved_weights(run: RunIndex, labels: Labels) -> Labels:
    """A module lists only the tensors that it has at the moment. What they were copied from or to
    is the same weight in another place. A cast on one device is not, unless the module keeps it:
    autocast's and the forward pass's own are activations."""
    device, by_module = run.trace.allocations.device, moved_by_a_module(run)
    source, copy = _copies(run)
    is_kept = by_module[copy]
    is_move = is_kept | (device[source] != device[copy])
    if not (is_move.any() or by_module.any()):
        return labels
    for category in (Category.BUFFER, Category.GRADIENT):
        same = _joined(source[is_kept], copy[is_kept], labels.of(category))
        labels = labels.give(category, "moved with its module", same)
    is_offloaded = mask_of(copy[is_move & run.lifetimes.is_persistent[source]], len(device))
    weights = labels.of(Category.PARAMETER) | (by_module & labels.missing)
    weights |= is_offloaded & weight_arguments(run)
    same = _joined(source[is_move], copy[is_move], weights)
    return labels.give(Category.PARAMETER, "a weight that was moved or copied", same)


def moved_by_a_module(run: RunIndex) -> Mask:
    """By `Module.to` and its like, by offloading, or for a replica. A broadcast's own buffers go
    before it ends."""
    ops, made = run.trace.ops, run.trace.allocations
    broadcast = pick(nearest(ops.parent, ops_named(run.trace, operators.BROADCAST)), made.op)
    is_moved = run.usage.made_under(*marks.MOVING_WEIGHTS)
    found: Mask = is_moved & ~run.lifetimes.is_scratch & (made.end > pick(ops.end, broadcast))
    return found


def _copies(run: RunIndex) -> tuple[Ints, Ints]:
    """What each `to` was given, and what it made."""
    uses, made = run.trace.uses, run.trace.allocations
    first_use = scatter_min(uses.op, np.arange(len(uses)), len(run.trace.ops))
    source = pick(uses.allocation, pick(first_use, made.op))
    is_copy = run.usage.made_by(ops_named(run.trace, operators.CASTS)) & ~run.lifetimes.is_scratch
    copy = np.flatnonzero(is_copy & (source >= 0))
    return source[copy], copy


def _joined(source: Ints, copy: Ints, chosen: Mask) -> Mask:
    """`chosen`, and all that a chain of copies leads to from them, either way."""
    found = chosen.copy()
    for chain in nx.connected_components(
        nx.Graph(zip(source.tolist(), copy.tolist(), strict=True))
    ):
        found[list(chain)] = chosen[list(chain)].any()
    return found
