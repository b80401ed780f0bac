"""A snapshot's old state, where backward keeps none of the gradients that it makes."""

from typing import NamedTuple

import numpy as np

from memprof.graph.phases import BACKWARD
from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.semantics.optimizers import MOST_STATE_TENSORS
from memprof.trace import NEVER, Category, Evidence, Ints, Mask
from memprof.trace.columns import group_ids, scatter_max, within_quota

_AGREEMENT = 0.9  # of the bytes. Buffers and batches may have a weight's size too.
_MOST_COPIES = 2 + MOST_STATE_TENSORS
_WITH_ADAM = 3


class _Sizes(NamedTuple):
    """A row for each size on each device."""

    bytes: Ints
    old: Ints  # how many blocks are from before the recording
    made: Ints  # the most that one backward pass made


def infer_accumulated(run: RunIndex, labels: Labels) -> Labels:
    """Backward makes a block for each weight even when it only adds it to an older gradient. The
    old blocks are then several copies of the model: the weights, their gradients, and the
    optimizer's state. How many shows in the counts, since every size has the same number."""
    allocations, lifetimes = run.trace.allocations, run.lifetimes
    is_preexisting = labels.missing & lifetimes.is_preexisting & (allocations.frame < 0)
    is_made = labels.missing & (lifetimes.phase == BACKWARD)
    is_preexisting &= allocations.end > allocations.start[is_made].min(
        initial=NEVER
    )  # no earlier results
    if run.trace.has(Evidence.OPERATORS) or not (is_preexisting.any() and is_made.any()):
        return labels
    size, first = group_ids(allocations.device, allocations.bytes)
    in_pass, each = group_ids(size[is_made], lifetimes.span[is_made])
    sizes = _Sizes(
        bytes=allocations.bytes[first],
        old=np.bincount(size[is_preexisting], minlength=len(first)),
        made=scatter_max(size[is_made][each], np.bincount(in_pass), len(first), 0),
    )
    copies = _copies(sizes)
    weights = np.minimum(sizes.old // max(copies, 1), sizes.made)
    is_kept = is_made & _reaches_its_update(run) & (weights[size] > 0)
    if not copies or allocations.bytes[is_kept].sum() > (1 - _AGREEMENT) * (weights @ sizes.bytes):
        return labels

    def of_each_size(order: Ints, chosen: Mask, count: int) -> Mask:
        rows = np.flatnonzero(chosen)
        rows = rows[np.argsort(order[rows], kind="stable")]
        return within_quota(size, rows, count * weights)

    lasts, steps = is_preexisting & (allocations.end == NEVER), len(run.phases.updates) > 0
    # A fused step makes no request, and may not show. Its two tensors are no gradients.
    adds = copies > 1 and (steps or copies != _WITH_ADAM)
    parameters = of_each_size(size, lasts, 1)
    gradients = of_each_size(allocations.end, is_preexisting & ~parameters, int(adds))
    state = of_each_size(size, lasts & ~parameters & ~gradients, (copies - 2) * (adds and steps))
    is_added = is_made & ~lifetimes.outlives_span & (weights[size] > 0) & adds
    return (
        labels.give(Category.PARAMETER, "old, lasting, and sized like a gradient", parameters)
        .give(Category.GRADIENT, "old, and sized like what backward adds to it", gradients)
        .give(Category.OPTIMIZER_STATE, "sized like a gradient, and more than its weight", state)
        .give(Category.AUTOGRAD_DETAIL, "made by backward and not a gradient", is_added)
    )


def _copies(sizes: _Sizes) -> int:
    """Of the model, or 0. Backward may make a weight's size more than once, so its count is only
    a limit, unless some size meets it exactly."""
    held = np.where(sizes.made > 0, sizes.bytes * sizes.old, 0)
    if 2 * held.sum() < sizes.bytes @ sizes.old:
        return 0
    possible = []
    for copies in range(1, _MOST_COPIES + 1):
        fits = (sizes.old % copies == 0) & (sizes.old <= copies * sizes.made)
        votes = held * (sizes.old > (copies > 1))  # a lone block is no copy, but a batch perhaps
        if votes[fits].sum() >= _AGREEMENT * votes.sum() > 0:
            possible.append(copies)
    met = [n for n in possible if ((sizes.old == n * sizes.made) & (sizes.made > 1)).any()]
    return max(met, default=min(possible, default=0))


def _reaches_its_update(run: RunIndex) -> Mask:
    """Or outlives its pass, if no update follows."""
    made, updates = run.trace.allocations, run.phases.updates.start
    next_update = np.append(updates, NEVER)[np.searchsorted(updates, made.start)]
    return np.where(next_update < NEVER, made.end > next_update, run.lifetimes.outlives_span)
