"""What memory that no event describes probably is, and which categories may lack part of it."""

from collections import Counter
from collections.abc import Iterator
from itertools import product

import numpy as np

from memprof.graph.phases import BACKWARD
from memprof.graph.run_index import RunIndex
from memprof.inference.preexisting.estimate import PreexistingEstimate
from memprof.inference.shapes import TensorShape, arguments
from memprof.inference.table import Rows, level_at
from memprof.semantics.scratch import BIAS_WORKSPACE, BLAS_WORKSPACES, MOST_WORKSPACES
from memprof.trace import BEFORE, NEVER, Category, Evidence, Mask, Origin
from memprof.trace.columns import group_ids
from memprof.trace.shapes import dtype_name
from memprof.units import format_size

_MOST_SIZES = 3
_TOLERANCE = 20  # a category is whole if it can lack no more than a twentieth
_STATE = (Category.PARAMETER, Category.OPTIMIZER_STATE, Category.GRADIENT)
_WORKSPACES, _ODDS_AND_ENDS = "math libraries' workspaces", "buffers or a batch"


def partial_categories(
    run: RunIndex, estimate: PreexistingEstimate, rows: Rows
) -> Iterator[tuple[str, Category]]:
    """For each device, the state of which more may be there than is labelled."""
    trace = run.trace
    if trace.has(Evidence.LIVE_SCAN) or not trace.has(Evidence.ADDRESSES):
        return
    # A plain profiler lists the weights of each module that it sees called.
    if run.has_flow and len(trace.calls) and not len(trace.ooms):
        return
    for device in np.unique(rows.device).tolist():
        own, name = rows.take(rows.device == device), run.strings.texts[device]
        if name != "cpu":
            old = _untraced(run, own)
            yield from ((name, each) for each in _STATE if _may_lack(run, estimate, own, old, each))
        elif _may_lack_weights(run, estimate, own):
            yield name, Category.PARAMETER


def _may_lack(
    run: RunIndex, estimate: PreexistingEstimate, own: Rows, old: Rows, category: Category
) -> bool:
    """Weights and their state last, unless an update replaces them. Gradients are freed."""
    known = own.take(own.category == run.strings.find(category))
    is_all_seen = category is not Category.PARAMETER and not (known.start == BEFORE).any()
    if not len(known) or is_all_seen:
        return False
    freed, persistent = old.take(_is_freed(old)), old.take(~_is_freed(old))
    hidden = int(freed.bytes[np.isin(freed.bytes, known.bytes)].sum())
    hidden += _beyond_workspaces(persistent) * (category is not Category.GRADIENT)
    least, whole = int(level_at(known, known.start).max()) // _TOLERANCE, persistent.bytes.sum()
    if category is Category.PARAMETER and hidden <= least < whole:
        # All but one of what passes for workspaces may be an output layer.
        return bool(least < estimate.tied_bytes <= whole - min(BLAS_WORKSPACES))
    return hidden > least


def _may_lack_weights(run: RunIndex, estimate: PreexistingEstimate, own: Rows) -> bool:
    """The CPU has no total to say so. Gradients show every trained weight, and layers only some
    of the frozen ones. Without stacks there may as well be too many."""
    weights = own.take(own.category == run.strings.find(Category.PARAMETER))
    if not len(run.trace.calls) or not (weights.start == BEFORE).any():
        return False
    return bool(weights.bytes.sum() > estimate.bytes_with_shapes(only_trained=True))


def untraced_notes(run: RunIndex, rows: Rows) -> Iterator[str]:
    """Of the device with the most."""
    on_each = (rows.take(rows.device == device) for device in np.unique(rows.device).tolist())
    own = max(on_each, key=lambda each: _untraced(run, each).bytes.sum(), default=rows)
    old = _untraced(run, own)
    if not (old.origin == Origin.INFERRED).any() and not (
        len(old) and run.trace.has(Evidence.ALLOCATOR_HISTORY)
    ):
        return
    probably = _probably(run, own, old)
    if probably == _ODDS_AND_ENDS and run.trace.has(Evidence.LIVE_SCAN):
        return  # every tensor is counted, and this is the rounding of their blocks
    said = f"`untraced` is {format_size(int(old.bytes.sum()))} from before the recording"
    if (old.origin == Origin.INFERRED).any():
        said += f" that only the allocator's total shows{_largest_argument(run, own, old)}"
    else:
        said += f": {_block_sizes(old)}"
    yield f"{said}. It is probably {probably}." + f" {_remedy(run)}" * (
        probably not in (_WORKSPACES, _ODDS_AND_ENDS)
    )


def _untraced(run: RunIndex, rows: Rows) -> Rows:
    return rows.take(
        (rows.category == run.strings.find(Category.UNTRACED)) & (rows.start == BEFORE)
    )


def _is_freed(old: Rows) -> Mask:
    found: Mask = (old.end < NEVER) & (old.origin != Origin.INFERRED)
    return found


def _beyond_workspaces(old: Rows) -> int:
    """A total is taken for workspaces only if they come to nearly all of it."""
    is_lump = old.origin == Origin.INFERRED
    lump, blocks = int(old.bytes[is_lump].sum()), old.bytes[~is_lump]
    counts = range(MOST_WORKSPACES + 1)
    left = (
        lump - size * many - BIAS_WORKSPACE * more
        for size, many, more in product(BLAS_WORKSPACES, counts[1:], counts)
    )
    is_workspace = np.isin(blocks, BLAS_WORKSPACES)
    is_workspace &= is_workspace.sum() <= MOST_WORKSPACES
    rest = min((each for each in left if 0 <= each < BIAS_WORKSPACE), default=lump)
    return rest + int(blocks[~is_workspace].sum())


def _block_sizes(old: Rows) -> str:
    counts = Counter(old.bytes.tolist())
    largest = sorted(counts, key=lambda size: -size * counts[size])[:_MOST_SIZES]
    others = len(old) - sum(counts[size] for size in largest)
    listed = [f"{counts[size]} x {format_size(size)}" for size in largest]
    return ", ".join(listed) + f" and {others} more block(s)" * (others > 0)


def _largest_argument(run: RunIndex, own: Rows, old: Rows) -> str:
    """A tensor that is larger than any with a row of its own must lie in the total."""
    ops = run.trace.ops
    rows = np.flatnonzero(ops.dtypes >= 0)
    rows = rows[group_ids(ops.shapes[rows], ops.dtypes[rows])[1]]
    above = own.bytes[own.category != old.category[0]].max(initial=0)
    given: list[TensorShape] = [
        each for row in rows.tolist() for each in arguments(run, row).values()
    ]
    found = [each for each in given if above < each.bytes <= old.bytes.sum()]
    if not found:
        return ", with no block sizes"
    top = max(found, key=lambda each: each.bytes)
    tensor = f"{dtype_name(top.dtype)} {list(top.shape)}"
    return f", with tensors as large as {tensor} ({format_size(top.bytes)})"


def _probably(run: RunIndex, own: Rows, old: Rows) -> str:
    whole = int(old.bytes.sum())
    weights = own.take(own.category == run.strings.find(Category.PARAMETER))
    has_state = (own.category == run.strings.find(Category.OPTIMIZER_STATE)).any()
    if 2 * _beyond_workspaces(old) < whole:
        return _WORKSPACES
    is_like_weights = 2 * old.bytes[np.isin(old.bytes, weights.bytes)].sum() > whole
    if 2 * old.bytes[_is_freed(old)].sum() > whole and not is_like_weights:
        return "what an earlier step left, since it is freed"
    if whole * _TOLERANCE < weights.bytes.sum():
        return _ODDS_AND_ENDS
    if is_like_weights:
        return "gradients, optimizer state or other copies of the weights, whose sizes it has"
    if run.trace.has(Evidence.LIVE_SCAN):
        return "workspaces, or what an extension holds"
    if not (run.phases.spans.name == BACKWARD).any() and not len(run.trace.ooms):
        return f"{'more ' * bool(len(weights))}weights, or a key-value cache"
    kinds = "frozen weights" if len(weights) else "weights"
    return f"{kinds}, {'optimizer state, ' * (not has_state)}buffers or data"


def _remedy(run: RunIndex) -> str:
    if run.trace.has(Evidence.LIVE_SCAN):
        return "To know, start the recording before it is made."
    if run.trace.has(Evidence.ALLOCATOR_HISTORY):
        return "To know, turn the history on before the model is built, or use `memprof run`."
    return "To know, use memprof.record() or `memprof run`."
