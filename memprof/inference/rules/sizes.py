"""The pass for old allocations of which only the size is known."""

import numpy as np
from numpy.typing import NDArray

from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.semantics.optimizers import MOST_STATE_TENSORS
from memprof.trace import NEVER, Category, Ints, Mask, pick
from memprof.trace.columns import group_ids, scatter_max, within_quota
from memprof.trace.nesting import covered, latest


def match_sizes(run: RunIndex, labels: Labels) -> Labels:
    """A gradient is as large as its weight, and so is each tensor of most optimizers' state. So
    for each gradient that one backward pass leaves, there may be one old gradient, which is freed,
    and one weight and a few tensors of state, which last. With no optimizer's step in sight, the
    further ones might as well be gradients, and are left."""
    updates, end = run.phases.updates, run.trace.allocations.end
    is_silent = run.lifetimes.is_preexisting & ~run.usage.is_mentioned
    # An optimizer that does not update in place frees what it replaces.
    lasts = (end == NEVER) | covered(updates.start, updates.end, end)
    is_freed = ~lasts & (run.lifetimes.freeing_node < 0)

    gradients = _up_to_quota(run, labels, is_silent & is_freed, Category.GRADIENT, 1)
    labels = labels.give(Category.GRADIENT, "old, freed, and sized like a gradient", gradients)
    weights = _up_to_quota(run, labels, is_silent & lasts, Category.PARAMETER, 1)
    labels = labels.give(Category.PARAMETER, "old, lasting, and sized like a gradient", weights)
    further, kind = is_silent & lasts & (len(updates) > 0), Category.OPTIMIZER_STATE
    state = _up_to_quota(run, labels, further, kind, _state_tensors(run, labels, further))
    return labels.give(kind, "sized like a gradient, and more than its weight", state)


def match_wider_sizes(run: RunIndex, labels: Labels) -> Labels:
    """Weights in half precision may be updated in single. Then each has the same number of lasting
    blocks of twice its size: a master copy, two tensors of state, or all three."""
    made, lifetimes = run.trace.allocations, run.lifetimes
    candidates = (
        labels.missing & lifetimes.is_preexisting & ~run.usage.is_mentioned & (made.end == NEVER)
    )
    if not (len(run.phases.updates) and candidates.any()):
        return labels
    size, sizes, gradients = _gradients_by_size(run, labels)
    device = scatter_max(size, made.device, len(sizes))
    half = latest(sizes, device, sizes // 2, device)
    wider = pick(gradients, half, 0) * (pick(device, half) == device) * (sizes % 2 == 0)
    if not gradients.any() or 2 * (wider @ sizes) < 3 * (gradients @ sizes):
        return labels
    copies = int(_for_each_gradient(size[candidates], wider, sizes).min())
    rows = np.flatnonzero(candidates)
    masters = within_quota(size, rows, wider * (copies % 2))
    state = within_quota(size, rows[~masters[rows]], wider * 2 * (copies > 1))
    reason = "old, lasting, and twice the size of a gradient"
    return labels.give(Category.PARAMETER, reason, masters).give(
        Category.OPTIMIZER_STATE, reason, state
    )


def _for_each_gradient(size: Ints, gradients: Ints, sizes: Ints) -> NDArray[np.float64]:
    """How many blocks there are, of each size that has a hundredth of the gradients' bytes."""
    held = gradients * sizes
    is_large = 100 * held >= held.sum()
    each: NDArray[np.float64] = (
        np.bincount(size, minlength=len(sizes))[is_large] / gradients[is_large]
    )
    return each


def _state_tensors(run: RunIndex, labels: Labels, further: Mask) -> int:
    """For each weight. Frozen weights add to some sizes, so the size with the fewest tells."""
    if run.has_flow:
        return MOST_STATE_TENSORS
    size, sizes, gradients = _gradients_by_size(run, labels)
    if not gradients.any():
        return MOST_STATE_TENSORS
    is_old_state = run.lifetimes.is_preexisting & (
        labels.of(Category.OPTIMIZER_STATE) | (further & labels.missing)
    )
    each = _for_each_gradient(size[is_old_state], gradients, sizes)
    # Only AMSGrad has as many as the most, and then every size has just that.
    is_most = len(each) and np.median(each) == each.min() == MOST_STATE_TENSORS
    return (
        MOST_STATE_TENSORS if is_most else min(int(each.min(initial=NEVER)), MOST_STATE_TENSORS - 1)
    )


def _gradients_by_size(run: RunIndex, labels: Labels) -> tuple[Ints, Ints, Ints]:
    """A number for each allocation's size and device. For each number: its bytes, and the most
    gradients that one pass left."""
    allocations, lifetimes = run.trace.allocations, run.lifetimes
    size, sizes = group_ids(allocations.device, allocations.bytes)
    gradients = labels.of(Category.GRADIENT) & ~lifetimes.is_preexisting
    in_pass, first = group_ids(size[gradients], lifetimes.span[gradients])
    most = scatter_max(size[gradients][first], np.bincount(in_pass), len(sizes), 0)
    return size, allocations.bytes[sizes], most


def _up_to_quota(
    run: RunIndex, labels: Labels, candidates: Mask, category: Category, multiple: int
) -> Mask:
    """The longest lived candidates of each size, until old memory of that category and size is
    `multiple` times the gradients of one pass."""
    candidates = candidates & labels.missing
    if not candidates.any():
        return candidates
    allocations, lifetimes = run.trace.allocations, run.lifetimes
    size, sizes, gradients = _gradients_by_size(run, labels)
    quota = multiple * gradients
    quota -= np.bincount(size[labels.of(category) & lifetimes.is_preexisting], minlength=len(sizes))
    rows = np.flatnonzero(candidates)
    rows = rows[np.argsort(-allocations.end[rows], kind="stable")]
    return within_quota(size, rows, quota)
