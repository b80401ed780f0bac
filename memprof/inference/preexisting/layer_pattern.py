"""Finds a snapshot's weights that receive no gradient, from sizes that repeat with the layers."""

from collections import Counter

import numpy as np

from memprof.graph.phases import BACKWARD, FORWARD
from memprof.graph.run_index import RunIndex
from memprof.inference.preexisting.blocks import Blocks
from memprof.semantics.trace_patterns import MODULE_CODE, MODULE_SETUP
from memprof.trace import NEVER, Category, Ints, Mask
from memprof.units import is_significant

_MIN_LAYERS = 3
_VECTOR_BYTES = range(128, (128 << 10) + 1)  # the size of a bias or of a norm's weight
_MAX_ROWS = 8  # of a weight matrix, per byte of the model's width. A key-value cache has more.
_MAX_EMBEDDINGS = 2  # with the vocabulary's size: the embedding and the output layer
_MAX_COPIES = 5
_MAX_UNEXPLAINED = 0.03  # the share of bytes that may fall outside the pattern
_MAX_LOGITS = 0.1  # the share of forward's results that may be logits


def count_frozen_weights(run: RunIndex, blocks: Blocks) -> tuple[Mask, Ints]:
    """Returns the candidate blocks, and how many of each size are weights.

    Stacked layers leave a pattern in the sizes of persistent blocks that data and caches do not:
    many vectors as long as the model is wide, and many matrices whose rows have that length.
    """
    allocations, lifetimes, labels = run.trace.allocations, run.lifetimes, blocks.labels
    is_built = run.usage.made_under(MODULE_SETUP) & ~run.usage.made_under(MODULE_CODE)
    is_unnamed = (lifetimes.is_preexisting & (allocations.frame < 0)) | is_built
    candidates = labels.missing & is_unnamed & (allocations.end == NEVER)
    in_backward = lifetimes.phase == BACKWARD
    if not (labels.of(Category.GRADIENT) & in_backward & lifetimes.outlives_span).any():
        # Backward adds to preexisting gradients, which have the sizes of its own blocks.
        candidates &= ~np.isin(allocations.bytes, allocations.bytes[in_backward]) | is_built
    # If an optimizer step was recorded, its state is matched, and what is left of a trained
    # weight's size is frozen. Otherwise such a block may be state.
    has_update, known = len(run.phases.updates) > 0, blocks.count(labels.of(Category.PARAMETER))
    candidates &= (lifetimes.is_preexisting & has_update) | (known[blocks.group] == 0)

    available, frozen = blocks.count(candidates), np.zeros_like(known)
    for device in np.unique(blocks.device[available > 0]).tolist():
        own = blocks.device == device
        sizes = blocks.bytes[own].tolist()
        unlabelled, labelled = (
            +Counter(dict(zip(sizes, count[own].tolist(), strict=True)))
            for count in (available, known)
        )
        results = allocations.bytes[(allocations.device == device) & (lifetimes.phase == FORWARD)]
        weights = _weight_sizes(unlabelled, labelled, results)
        copies = 1 if has_update and known[own].any() else _repetitions(weights)
        frozen[own] = [weights.get(size, 0) // copies for size in sizes]
    return candidates, frozen


def _weight_sizes(counts: Counter[int], known: Counter[int], results: Ints) -> dict[int, int]:
    """Returns the entries of `counts` whose sizes fit the pattern. `known` counts labelled
    weights."""
    vectors = {size: n for size, n in (counts + known).items() if size in _VECTOR_BYTES}
    width = max(vectors, key=lambda size: (vectors[size], size), default=0)
    if vectors.get(width, 0) < _MIN_LAYERS:
        return {}
    # Norms may be kept in float32 beside half-precision matrices.
    has_rows = [size for size in counts if 2 * size % width == 0 or size < width]
    in_layers = [
        size
        for size in has_rows
        if counts[size] + known[size] >= _MIN_LAYERS and size <= _MAX_ROWS * width**2
    ]
    if max(in_layers, default=0) <= width:
        return {}
    tables = [
        size
        for size in has_rows
        if size not in in_layers and _is_embedding_size(size, width, results)
    ]
    tables = (
        [max(tables)] if tables and counts[max(tables)] <= _MAX_COPIES * _MAX_EMBEDDINGS else []
    )
    return {size: counts[size] for size in (*in_layers, *tables)}


def _is_embedding_size(size: int, width: int, results: Ints) -> bool:
    """Whether `size` fits a matrix with a row for each word of a vocabulary. The logits have a
    number for each row, and few other `results` do."""
    if size <= width**2 // 2 or size % width:
        return False
    return bool(0 < (results % (size // width) == 0).sum() < _MAX_LOGITS * len(results))


def _repetitions(counts: dict[int, int]) -> int:
    """Returns how often the whole pattern repeats, as preexisting gradients and optimizer state
    make it do. Even the rarest size then occurs more often than an embedding and an output layer
    explain."""
    whole = sum(size * count for size, count in counts.items())
    rarest = min((n for size, n in counts.items() if is_significant(size * n, whole)), default=0)

    def left_over(copies: int) -> int:
        """Returns the bytes that do not fit. A batch or a workspace may have a weight's size."""
        return sum(size * (count % copies) for size, count in counts.items())

    possible = [n for n in range(1, _MAX_COPIES + 1) if rarest // n <= _MAX_EMBEDDINGS]
    best = min(possible, key=left_over, default=1)
    return best if left_over(best) <= _MAX_UNEXPLAINED * whole else 1
