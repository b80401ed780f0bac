"""A snapshot's weights that get no gradient, by sizes that repeat with the layers."""

from collections import Counter

import numpy as np

from memprof.graph.phases import BACKWARD, FORWARD
from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.semantics.marks import BUILDING, MODULE_CODE
from memprof.trace import NEVER, Category, Evidence, Ints
from memprof.trace.columns import rank_in_group
from memprof.units import matters

_FEWEST_LAYERS = 3
_VECTOR_BYTES = range(128, (128 << 10) + 1)  # one number for each unit of a model's width
_MOST_ROWS = 8  # of a layer's matrix, for each byte of its width. A key-value cache has more.
_MOST_TABLES = 2  # of one size: the embedding, and the output layer
_MOST_COPIES = 5
_MOST_STRAYS = 0.03  # of the bytes
_MOST_LOGITS = 0.1  # of a forward pass's results


def infer_layers(run: RunIndex, labels: Labels) -> Labels:
    """A stack of layers leaves a pattern in the sizes of lasting blocks that data and caches do
    not: many vectors as long as the model is wide, and many matrices whose rows are that long."""
    made, lifetimes = run.trace.allocations, run.lifetimes
    if run.trace.has(Evidence.OPERATORS):
        return labels
    is_built = run.usage.made_under(BUILDING) & ~run.usage.made_under(MODULE_CODE)
    is_unnamed = (lifetimes.is_preexisting & (made.frame < 0)) | is_built
    candidates = labels.missing & is_unnamed & (made.end == NEVER)
    in_backward = lifetimes.phase == BACKWARD
    if not (labels.of(Category.GRADIENT) & in_backward & lifetimes.outlives_span).any():
        # Backward adds to old gradients, which are then among the blocks of its sizes.
        candidates &= ~np.isin(made.bytes, made.bytes[in_backward]) | is_built
    found = np.zeros(len(made), bool)
    for device in np.unique(made.device[candidates]).tolist():
        is_there = made.device == device
        known = made.bytes[is_there & labels.of(Category.PARAMETER)]
        # What an optimizer in plain sight leaves of a trained size is frozen. Else it may be state.
        is_frozen = lifetimes.is_preexisting & (len(run.phases.updates) > 0)
        rows = np.flatnonzero(candidates & is_there & (is_frozen | ~np.isin(made.bytes, known)))
        results = made.bytes[is_there & (lifetimes.phase == FORWARD)]
        weights = _weights(Counter(made.bytes[rows].tolist()), Counter(known.tolist()), results)
        copies = 1 if len(run.phases.updates) and len(known) else _copies(weights)
        quota = np.array(
            [weights.get(size, 0) // copies for size in made.bytes[rows].tolist()], np.int64
        )
        found[rows] = rank_in_group(made.bytes[rows]) < quota
    return labels.give(
        Category.PARAMETER, "lasting, and of a size that repeats with the layers", found
    )


def _weights(counts: Counter[int], known: Counter[int], results: Ints) -> dict[int, int]:
    """The counts of the sizes that are weights'."""
    vectors = {size: n for size, n in (counts + known).items() if size in _VECTOR_BYTES}
    width = max(vectors, key=lambda size: (vectors[size], size), default=0)
    if vectors.get(width, 0) < _FEWEST_LAYERS:
        return {}
    # Norms may be kept in single precision beside matrices in half.
    has_rows = [size for size in counts if 2 * size % width == 0 or size < width]
    in_layers = [
        size
        for size in has_rows
        if counts[size] + known[size] >= _FEWEST_LAYERS and size <= _MOST_ROWS * width**2
    ]
    if max(in_layers, default=0) <= width:
        return {}
    tables = [
        size for size in has_rows if size not in in_layers and _is_table(size, width, results)
    ]
    tables = [max(tables)] if tables and counts[max(tables)] <= _MOST_COPIES * _MOST_TABLES else []
    return {size: counts[size] for size in (*in_layers, *tables)}


def _is_table(size: int, width: int, results: Ints) -> bool:
    """Of a vocabulary. The logits have a number for each of its rows, and little else has."""
    if size <= width**2 // 2 or size % width:
        return False
    return bool(0 < (results % (size // width) == 0).sum() < _MOST_LOGITS * len(results))


def _copies(counts: dict[int, int]) -> int:
    """Gradients and an optimizer's state from before the recording repeat the whole pattern. Then
    even the rarest size comes more often than a model's two ends would explain."""
    whole = sum(size * count for size, count in counts.items())
    rarest = min((n for size, n in counts.items() if matters(size * n, whole)), default=0)

    def left_over(copies: int) -> int:
        """A batch or a workspace may have a weight's size."""
        return sum(size * (count % copies) for size, count in counts.items())

    possible = [n for n in range(1, _MOST_COPIES + 1) if rarest // n <= _MOST_TABLES]
    best = min(possible, key=left_over, default=1)
    return best if left_over(best) <= _MOST_STRAYS * whole else 1
