"""Counts the trained weights of each size from the blocks that backward allocates for gradients."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from memprof.graph.phases import BACKWARD
from memprof.graph.run_index import RunIndex
from memprof.inference.backward_results import alive_at_end_of_backward
from memprof.inference.input_shapes import has_input_shapes
from memprof.inference.preexisting.blocks import Blocks, Role
from memprof.semantics.optimizers import MAX_STATE_TENSORS
from memprof.trace import NEVER, Category, Evidence, Ints, Mask, pick
from memprof.trace.shapes import could_be_rounded_from

_AGREEMENT = 0.9  # the share of bytes that must fit. Buffers and batches may have a weight's size.
_MAX_COPIES = 2 + MAX_STATE_TENSORS
_WEIGHTS_AND_ADAM_STATE = 3


class GradientCounts(NamedTuple):
    """Counts for each group of `Blocks`."""

    trained: Ints  # weights that receive a gradient
    accumulated: Ints  # weights whose gradient is added to a preexisting one


def count_gradients(run: RunIndex, blocks: Blocks) -> GradientCounts:
    """A gradient is as large as its weight, and one backward pass computes one for each trained
    weight. The pass either stores that gradient, or adds it to an earlier one and frees it."""
    trained = accumulated = np.zeros(len(blocks.bytes), np.int64)
    if not run.trace.has(Evidence.OPERATORS):
        trained, accumulated = _from_copies_of_the_model(run, blocks)
        is_incoming = (run.lifetimes.phase == BACKWARD) & ~run.lifetimes.outlives_span
        blocks.assign(Role.INCOMING_GRADIENT, is_incoming & (accumulated[blocks.group] > 0))
        is_workspace = blocks.labels.of(Category.TEMPORARY)
        blocks.assign(Role.SHORT_LIVED_GRADIENT, alive_at_end_of_backward(run, is_workspace))
    elif not run.has_tensor_ids and not has_input_shapes(run):
        return _from_accumulate_grad(run, blocks)
    is_stored = blocks.labels.of(Category.GRADIENT) & ~run.lifetimes.is_preexisting
    if accumulated.any():  # then a block that only resembles a gradient must not add a weight
        is_stored &= ~blocks.roles[Role.SHORT_LIVED_GRADIENT]
    return GradientCounts(np.maximum(trained, blocks.most_in_one_pass(is_stored)), accumulated)


def alive_in_first_backward(run: RunIndex) -> Mask:
    """Selects the preexisting blocks without a stack that backward could have added to. The results
    of an earlier forward pass are freed before that."""
    allocations, lifetimes = run.trace.allocations, run.lifetimes
    first_backward = allocations.start[lifetimes.phase == BACKWARD].min(initial=NEVER)
    found: Mask = lifetimes.is_preexisting & (allocations.frame < 0)
    found &= allocations.end > first_backward
    return found


def _from_accumulate_grad(run: RunIndex, blocks: Blocks) -> GradientCounts:
    """For operators without shapes. AccumulateGrad stores the block that it receives, or frees it
    after adding or copying it."""
    lifetimes, accumulates = run.lifetimes, run.autograd.accumulates
    in_backward = (run.trace.allocations.op >= 0) & (lifetimes.phase == BACKWARD)
    is_gradient = in_backward & blocks.labels.of(Category.GRADIENT)
    is_copy = run.usage.made_by(accumulates)
    is_freed = in_backward & pick(accumulates, lifetimes.freeing_node, False)
    is_received = (is_freed | is_gradient) & ~is_copy

    passes, most = np.unique(lifetimes.span[in_backward]), Counter[int]()
    for span in passes.tolist():
        received = Counter(blocks.group[is_received & (lifetimes.span == span)].tolist())
        most = _merge_passes(blocks, most, received)
    in_first = np.isin(lifetimes.span, passes[:1])
    freed = blocks.count(is_freed & ~is_copy & in_first)
    return GradientCounts(
        trained=np.bincount(np.fromiter(most.elements(), np.int64), minlength=len(blocks.bytes)),
        accumulated=(freed - blocks.count(is_gradient & is_copy & in_first)).clip(0),
    )


def _merge_passes(blocks: Blocks, one: Counter[int], other: Counter[int]) -> Counter[int]:
    """Returns the larger count for each group. The allocator may give the same gradient a larger
    block in one pass than in the other, and then only the smaller block counts."""
    only_one, only_other = (sorted(each.elements()) for each in (one - other, other - one))
    duplicates = Counter[int]()
    while only_one and only_other:
        smaller, larger = sorted((only_one, only_other), key=lambda groups: groups[-1])
        group = larger.pop()
        fits = could_be_rounded_from(blocks.bytes[[group]], blocks.bytes[smaller[-1:]])[0]
        if fits and blocks.device[group] == blocks.device[smaller[-1]]:
            duplicates[group] += 1
            smaller.pop()
    return (one | other) - duplicates


def _from_copies_of_the_model(run: RunIndex, blocks: Blocks) -> GradientCounts:
    """For a snapshot in which backward stores no gradients. Backward still allocates a block for
    each weight. The preexisting blocks are then several copies of the model (weights, gradients and
    optimizer state), so the count of every size is a multiple of the number of copies."""
    is_candidate = blocks.labels.missing | blocks.labels.of(Category.GRADIENT)
    in_backward = is_candidate & (run.lifetimes.phase == BACKWARD)
    preexisting = blocks.count(is_candidate & alive_in_first_backward(run))
    allocated = blocks.most_in_one_pass(in_backward)
    copies = _number_of_copies(blocks.bytes, preexisting, allocated)
    trained = np.minimum(preexisting // max(copies, 1), allocated)
    stored = blocks.count(in_backward & _reaches_next_update(run)) * (trained > 0)
    if not copies or stored @ blocks.bytes > (1 - _AGREEMENT) * (trained @ blocks.bytes):
        return GradientCounts(np.zeros_like(trained), np.zeros_like(trained))
    # A fused step allocates nothing, and may not show. Its two state tensors are not gradients.
    accumulates = copies > 1 and (len(run.phases.updates) > 0 or copies != _WEIGHTS_AND_ADAM_STATE)
    return GradientCounts(trained, trained * accumulates)


def _number_of_copies(size: Ints, preexisting: Ints, allocated: Ints) -> int:
    """Returns how many copies of the model the preexisting blocks are, or 0. Backward may allocate
    a weight's size more than once, so `allocated` is only an upper bound on the weights of a size,
    unless some size meets it exactly."""
    held = np.where(allocated > 0, size * preexisting, 0)
    if 2 * held.sum() < size @ preexisting:
        return 0
    possible = []
    for copies in range(1, _MAX_COPIES + 1):
        fits = (preexisting % copies == 0) & (preexisting <= copies * allocated)
        compared = held * (preexisting > (copies > 1))  # a single block may be a batch
        if compared[fits].sum() >= _AGREEMENT * compared.sum() > 0:
            possible.append(copies)
    exact = [n for n in possible if ((preexisting == n * allocated) & (allocated > 1)).any()]
    return max(exact, default=min(possible, default=0))


def _reaches_next_update(run: RunIndex) -> Mask:
    """Selects the blocks that are alive at the next optimizer step, or that outlive their pass if
    no step follows."""
    allocations = run.trace.allocations
    next_update = run.phases.next_update(allocations.start)
    return np.where(next_update < NEVER, allocations.end > next_update, run.lifetimes.outlives_span)
