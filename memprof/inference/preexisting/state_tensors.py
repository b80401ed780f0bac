"""Counts the tensors that the optimizer keeps for each trained weight."""

import numpy as np
from numpy.typing import NDArray

from memprof.graph.matching import scopes_named
from memprof.graph.phases import OPTIMIZER
from memprof.graph.run_index import RunIndex
from memprof.inference.preexisting.blocks import Blocks
from memprof.semantics import optimizers
from memprof.semantics.optimizers import MAX_STATE_TENSORS
from memprof.trace import Category, Evidence, Ints, Mask, pick
from memprof.trace.nesting import covered, latest


def count_state_tensors(run: RunIndex, blocks: Blocks, trained: Ints) -> int:
    """Returns the number of state tensors with the size of their weight. The blocks left over after
    the weights and gradients show it. If there are none, the optimizer's operators do. Without an
    optimizer step, leftover blocks might as well be gradients, so the result is 0."""
    if not len(run.phases.updates):
        return 0
    if run.has_tensor_ids:  # the state in use is labelled already, so an upper bound is enough
        return MAX_STATE_TENSORS
    count = 0
    if trained.any():
        leftover = blocks.count(blocks.is_anonymous & blocks.persists & blocks.labels.missing)
        leftover += blocks.count_preexisting(Category.OPTIMIZER_STATE)
        ratios = _blocks_per_weight(blocks, leftover, trained)
        # Frozen weights add to some sizes, so the smallest ratio counts. Only AMSGrad has the most
        # tensors, and then nearly every size has exactly that ratio.
        if len(ratios) and np.median(ratios) == ratios.min() == MAX_STATE_TENSORS:
            return MAX_STATE_TENSORS
        count = int(ratios.min(initial=MAX_STATE_TENSORS - 1))
    return count or (_by_optimizer(run) if run.trace.has(Evidence.OPERATORS) else 0)


def count_float32_copies(blocks: Blocks, candidates: Mask, trained: Ints) -> tuple[Ints, int]:
    """Half-precision weights may be updated in float32. Each then has the same number of blocks of
    twice its size: a master weight (1), two state tensors (2), or all three (3).

    Returns the number of trained weights of half of each size, and that number of blocks.
    """
    size, device = blocks.bytes, blocks.device
    half = latest(size, device, size // 2, device)
    halves = pick(trained, half, 0) * (pick(device, half) == device) * (size % 2 == 0)
    if not trained.any() or 2 * (halves @ size) < 3 * (trained @ size):
        return halves, 0
    ratios = _blocks_per_weight(blocks, blocks.count(candidates), halves)
    return halves, int(ratios.min()) if len(ratios) else 0


def _blocks_per_weight(blocks: Blocks, count: Ints, weights: Ints) -> NDArray[np.float64]:
    """Returns `count / weights` for each size that has at least 1% of the weights' bytes."""
    held = weights * blocks.bytes
    is_large = (100 * held >= held.sum()) & (weights > 0)
    ratios: NDArray[np.float64] = count[is_large] / weights[is_large]
    return ratios


def _by_optimizer(run: RunIndex) -> int:
    """Returns the count for the optimizer that runs. With several, it returns the smallest."""
    trace = run.trace
    scopes, in_update = scopes_named(trace, optimizers.STEP), run.phases.of_op == OPTIMIZER
    names = set()
    for code in np.unique(scopes.name).tolist():
        name, own = (
            optimizers.name_from_scope(trace.strings.texts[code]),
            scopes.take(scopes.name == code),
        )
        if not optimizers.is_known(name):
            ops = trace.ops.take(in_update & covered(own.start, own.end, trace.ops.start))
            files = _texts(run, pick(trace.frames.file, ops.frame))
            name = optimizers.name_from_stacks_or_operators(files, _texts(run, ops.name)) or name
        names.add(name)
    work = _texts(run, trace.ops.name[in_update])
    return min((optimizers.state_tensors(name, work) for name in names), default=0)


def _texts(run: RunIndex, codes: Ints) -> list[str]:
    return run.strings.decode(np.unique(codes[codes >= 0]))
