"""Describes the `untraced` memory, and finds the categories that it may hide a part of."""

from collections import Counter
from collections.abc import Iterator
from itertools import product

import numpy as np

from memprof.graph.phases import BACKWARD
from memprof.graph.run_index import RunIndex
from memprof.inference.input_shapes import TensorShape, arguments
from memprof.inference.preexisting.estimate import PreexistingEstimate
from memprof.inference.table import Rows, level_at
from memprof.semantics.scratch import BIAS_WORKSPACE, BLAS_WORKSPACES, MAX_WORKSPACES
from memprof.trace import BEFORE, NEVER, Affects, Category, Evidence, Mask, Note, Origin
from memprof.trace.columns import group_ids
from memprof.trace.shapes import dtype_name
from memprof.units import format_size

_MAX_SIZES = 3
_TOLERANCE = 20  # a category is complete if at most a twentieth of it can be missing
_STATE = (Category.PARAMETER, Category.OPTIMIZER_STATE, Category.GRADIENT)
_WORKSPACES, _BUFFERS_OR_BATCH = "math libraries' workspaces", "buffers or a batch"


def partial_categories(
    run: RunIndex, estimate: PreexistingEstimate, rows: Rows
) -> Iterator[tuple[str, Category]]:
    """Yields each device and category that may have more memory than is labelled."""
    trace = run.trace
    if trace.has(Evidence.LIVE_SCAN) or not trace.has(Evidence.ADDRESSES):
        return
    # A plain profiler lists the weights of each module that it sees called.
    if run.has_tensor_ids and len(trace.calls) and not len(trace.ooms):
        return
    for device in np.unique(rows.device).tolist():
        own, name = rows.take(rows.device == device), run.strings.texts[device]
        if name != "cpu":
            untraced = _untraced(run, own)
            yield from (
                (name, each) for each in _STATE if _may_lack(run, estimate, own, untraced, each)
            )
        elif _may_lack_weights(run, estimate, own):
            yield name, Category.PARAMETER


def _may_lack(
    run: RunIndex, estimate: PreexistingEstimate, own: Rows, untraced: Rows, category: Category
) -> bool:
    """Whether the `untraced` rows may hide part of a category. Weights and optimizer state are
    never freed, unless an update replaces them. Gradients are freed."""
    known = own.take(own.category == run.strings.find(category))
    is_all_seen = category is not Category.PARAMETER and not (known.start == BEFORE).any()
    if not len(known) or is_all_seen:
        return False
    freed, persistent = untraced.take(_is_freed(untraced)), untraced.take(~_is_freed(untraced))
    hidden = int(freed.bytes[np.isin(freed.bytes, known.bytes)].sum())
    hidden += _beyond_workspaces(persistent) * (category is not Category.GRADIENT)
    least, whole = int(level_at(known, known.start).max()) // _TOLERANCE, persistent.bytes.sum()
    if category is Category.PARAMETER and hidden <= least < whole:
        # Apart from one workspace, what looks like workspaces may be an untied output layer.
        return bool(least < estimate.tied_bytes <= whole - min(BLAS_WORKSPACES))
    return hidden > least


def _may_lack_weights(run: RunIndex, estimate: PreexistingEstimate, own: Rows) -> bool:
    """For the CPU, which has no allocator total. Gradients show every trained weight, but layers
    show only some frozen weights. Without stacks, the count may just as well be too high."""
    weights = own.take(own.category == run.strings.find(Category.PARAMETER))
    if not len(run.trace.calls) or not (weights.start == BEFORE).any():
        return False
    return bool(weights.bytes.sum() > estimate.bytes_with_shapes(only_trained=True))


def untraced_notes(run: RunIndex, own: Rows, device: str) -> Iterator[Note]:
    """Yields a note about the untraced memory among one device's rows."""
    untraced = _untraced(run, own)
    if not (untraced.origin == Origin.INFERRED).any() and not (
        len(untraced) and run.trace.has(Evidence.ALLOCATOR_HISTORY)
    ):
        return
    contents = _likely_contents(run, own, untraced)
    if contents == _BUFFERS_OR_BATCH and run.trace.has(Evidence.LIVE_SCAN):
        return  # every tensor is counted, and this is the rounding of their blocks
    size = format_size(int(untraced.bytes.sum()))
    text = f"`untraced` on {device} is {size} from {_when_allocated(run)}"
    is_inferred = (untraced.origin == Origin.INFERRED).any()
    text += _largest_argument(run, own, untraced) if is_inferred else f": {_block_sizes(untraced)}"
    text += f". It is probably {contents}."
    text += f" {_remedy(run)}" * (contents not in (_WORKSPACES, _BUFFERS_OR_BATCH))
    yield Note(text, Affects.BREAKDOWN, _beyond_workspaces(untraced), device)


def _when_allocated(run: RunIndex) -> str:
    """A script's recording may begin after some of its steps."""
    if (skipped := int(run.trace.steps.number[:1].sum())) <= 0:
        return "before the recording"
    steps = f"{skipped:,} steps" if skipped > 1 else "step"
    return f"the script's setup or its first {steps}, before the first recorded one"


def _untraced(run: RunIndex, rows: Rows) -> Rows:
    return rows.take(
        (rows.category == run.strings.find(Category.UNTRACED)) & (rows.start == BEFORE)
    )


def _is_freed(untraced: Rows) -> Mask:
    found: Mask = (untraced.end < NEVER) & (untraced.origin != Origin.INFERRED)
    return found


def _beyond_workspaces(untraced: Rows) -> int:
    """Returns the bytes that math libraries' workspaces do not explain. A total without block sizes
    counts as workspaces only if they make up nearly all of it."""
    is_total = untraced.origin == Origin.INFERRED
    total, blocks = int(untraced.bytes[is_total].sum()), untraced.bytes[~is_total]
    counts = range(MAX_WORKSPACES + 1)
    left = (
        total - size * many - BIAS_WORKSPACE * more
        for size, many, more in product(BLAS_WORKSPACES, counts[1:], counts)
    )
    is_workspace = np.isin(blocks, BLAS_WORKSPACES)
    is_workspace &= is_workspace.sum() <= MAX_WORKSPACES
    rest = min((each for each in left if 0 <= each < BIAS_WORKSPACE), default=total)
    return rest + int(blocks[~is_workspace].sum())


def _block_sizes(untraced: Rows) -> str:
    counts = Counter(untraced.bytes.tolist())
    largest = sorted(counts, key=lambda size: -size * counts[size])[:_MAX_SIZES]
    others = len(untraced) - sum(counts[size] for size in largest)
    listed = [f"{counts[size]} x {format_size(size)}" for size in largest]
    return ", ".join(listed) + f" and {others} more block(s)" * (others > 0)


def _largest_argument(run: RunIndex, own: Rows, untraced: Rows) -> str:
    """Describes the largest operator input that must be untraced, because it is larger than every
    other row."""
    ops = run.trace.ops
    rows = np.flatnonzero(ops.dtypes >= 0)
    rows = rows[group_ids(ops.shapes[rows], ops.dtypes[rows])[1]]
    above = own.bytes[own.category != untraced.category[0]].max(initial=0)
    given: list[TensorShape] = [
        each for row in rows.tolist() for each in arguments(run, row).values()
    ]
    found = [each for each in given if above < each.bytes <= untraced.bytes.sum()]
    if not found:
        return ""
    top = max(found, key=lambda each: each.bytes)
    tensor = f"{dtype_name(top.dtype)} {list(top.shape)}"
    return f", with tensors as large as {tensor} ({format_size(top.bytes)})"


def _likely_contents(run: RunIndex, own: Rows, untraced: Rows) -> str:
    whole = int(untraced.bytes.sum())
    weights = own.take(own.category == run.strings.find(Category.PARAMETER))
    has_state = (own.category == run.strings.find(Category.OPTIMIZER_STATE)).any()
    if 2 * _beyond_workspaces(untraced) < whole:
        return _WORKSPACES
    is_like_weights = 2 * untraced.bytes[np.isin(untraced.bytes, weights.bytes)].sum() > whole
    if 2 * untraced.bytes[_is_freed(untraced)].sum() > whole and not is_like_weights:
        return "left over from an earlier step, since it is freed during the recording"
    if whole * _TOLERANCE < weights.bytes.sum():
        return _BUFFERS_OR_BATCH
    if is_like_weights:
        return "gradients, optimizer state or other copies of the weights, since it has their sizes"
    if run.trace.has(Evidence.LIVE_SCAN):
        return "workspaces, or memory held by an extension"
    if not (run.phases.spans.name == BACKWARD).any() and not len(run.trace.ooms):
        return f"{'more ' * bool(len(weights))}weights, or a key-value cache"
    kinds = "frozen weights" if len(weights) else "weights"
    return f"{kinds}, {'optimizer state, ' * (not has_state)}buffers or data"


def _remedy(run: RunIndex) -> str:
    if run.trace.has(Evidence.LIVE_SCAN):
        return "To identify it, start the recording before it is allocated."
    if run.trace.has(Evidence.ALLOCATOR_HISTORY):
        return "To identify it, turn the memory history on before the model is built."
    return "To identify it, use memprof.record() or `memprof run`."
