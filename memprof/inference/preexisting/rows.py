"""Rows for memory from before the window that no event describes.

Shapes show part of it. On an accelerator the allocator's total gives the rest, as `untraced`.
"""

import numpy as np
from numpy.typing import ArrayLike

from memprof.graph.phases import FORWARD
from memprof.graph.run_index import RunIndex
from memprof.inference.preexisting.guesses import guesses
from memprof.inference.preexisting.layer_calls import is_unconfirmed
from memprof.inference.table import Rows, level_at
from memprof.trace import BEFORE, NEVER, NONE, Category, Evidence, Ints, Origin
from memprof.trace.columns import run_starts
from memprof.trace.shapes import dtype_name

_REASONS = {
    Category.PARAMETER: "inferred: sized by the shapes of gradients and of layers' weights",
    Category.GRADIENT: "inferred: an earlier gradient, which backward adds to or zero_grad frees",
    Category.OPTIMIZER_STATE: "inferred: what this optimizer keeps for a weight of this shape",
    Category.INPUT: "inferred: sized by the shape given to the first layer or the loss",
}


def with_preexisting(run: RunIndex, rows: Rows) -> Rows:
    """`rows`, and after them rows for what they leave unexplained."""
    totals, cpu = run.trace.totals, run.strings.find("cpu")
    totals = totals.take((totals.allocated >= 0) & (totals.device != cpu))
    accelerators = np.unique(np.append(totals.device, rows.device[rows.device != cpu]))
    # Shapes name no device. With several accelerators they cannot be placed, nor in a GPU run
    # that has only CPU events.
    if not len(accelerators) and not run.trace.has(Evidence.KERNELS):
        if is_unconfirmed(run):
            return rows
        return rows.concat(_from_shapes(run, rows, cpu, room=NEVER))
    for device in np.unique(totals.device).tolist():
        counted, known = totals.take(totals.device == device), rows.take(rows.device == device)
        unexplained = counted.allocated - level_at(known, counted.time)
        if len(accelerators) == 1:
            guessed = _from_shapes(run, known, device, room=max(int(unexplained.min()), 0))
            rows, unexplained = rows.concat(guessed), unexplained - guessed.bytes.sum()
        rows = rows.concat(untraced_rows(run, device, counted.time, unexplained.clip(0)))
    return rows


def untraced_rows(run: RunIndex, device: int, time: Ints, level: Ints) -> Rows:
    """One row for what is always there, and one for each stretch with more."""
    floor, changes = level.min(), np.flatnonzero(run_starts(level))
    later = time[changes[1:]]
    rows = inferred_rows(
        device=device,
        bytes=np.append(floor, level[changes] - floor),
        start=np.append([BEFORE, BEFORE], later),
        end=np.concatenate([[NEVER], later, [NEVER]]),
        category=run.strings.code(Category.UNTRACED),
        reason=run.strings.code("in the allocator's total, but in no event"),
    )
    return rows.take(rows.bytes > 0)


def _from_shapes(run: RunIndex, known: Rows, device: int, room: int) -> Rows:
    """Guesses for as long as they fit in `room`, less those that `known` rows already cover."""
    has_shapes = (run.trace.ops.dtypes >= 0).any()
    # Blocks' sizes are a weaker sign, and may only divide up an allocator's total.
    has_sizes = run.trace.has(Evidence.OPERATORS) and room < NEVER
    has_sizes &= not run.trace.has(Evidence.LIVE_PROCESS)
    if not (has_shapes or has_sizes):
        return Rows.of()
    code, kept = run.strings.code, []
    covered = _covered(run, known)
    for guess in guesses(run, known):
        size = guess.tensor.bytes
        if covered[guess.category] >= size:
            covered[guess.category] -= size
        elif size <= room:
            kept.append(guess)
            room -= size
    return inferred_rows(
        bytes=[guess.tensor.bytes for guess in kept],
        device=device,
        start=BEFORE,
        end=[guess.end for guess in kept],
        category=[code(guess.category) for guess in kept],
        reason=[code(_REASONS[guess.category]) for guess in kept],
        module=[guess.module for guess in kept],
        shape=[code(str(list(guess.tensor.shape))) for guess in kept] if has_shapes else NONE,
        dtype=[code(dtype_name(guess.tensor.dtype)) for guess in kept] if has_shapes else NONE,
    )


def _covered(run: RunIndex, known: Rows) -> dict[Category, int]:
    """The bytes of known rows that a guess of each category would count a second time."""
    spans = run.phases.spans
    first_forward = spans.start[spans.name == FORWARD][:1]
    own = {each: known.take(known.category == run.strings.find(each)) for each in _REASONS}
    gradients = own[Category.GRADIENT]
    return {
        **{each: int(rows.bytes[rows.end == NEVER].sum()) for each, rows in own.items()},
        Category.GRADIENT: int(gradients.bytes[gradients.start == BEFORE].sum()),
        Category.INPUT: int(level_at(own[Category.INPUT], first_forward).sum()),
    }


def inferred_rows(**columns: ArrayLike) -> Rows:
    return Rows.of(origin=Origin.INFERRED, saved=0, made=0, last_use=BEFORE, **columns)
