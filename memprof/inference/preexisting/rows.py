"""Adds rows for preexisting memory that no event describes.

The estimate explains part of it. On an accelerator, the rest of the allocator's total is
`untraced`.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from memprof.graph.matching import ops_named
from memprof.graph.phases import FORWARD
from memprof.graph.run_index import RunIndex
from memprof.inference.input_shapes import TensorShape, arguments, has_input_shapes
from memprof.inference.preexisting.estimate import PreexistingEstimate, Weight
from memprof.inference.table import Rows, level_at
from memprof.semantics import operators
from memprof.trace import BEFORE, NEVER, NONE, Category, Evidence, Ints, Origin
from memprof.trace.columns import run_starts
from memprof.trace.shapes import could_be_rounded_from, dtype_name

REASONS = {
    Category.PARAMETER: "inferred: sized from the shapes of gradients and of layers' weights",
    Category.GRADIENT: "inferred: an earlier gradient, which backward adds to or zero_grad frees",
    Category.OPTIMIZER_STATE: "inferred: the state that this optimizer keeps for such a weight",
    Category.INPUT: "inferred: sized from the input shape of the first layer or the loss",
}


class _Tensor(NamedTuple):
    category: Category
    bytes: int
    shape: TensorShape | None
    module: int = NONE
    end: int = NEVER


def with_preexisting(run: RunIndex, estimate: PreexistingEstimate, rows: Rows) -> Rows:
    """Returns `rows`, followed by rows for the memory that they leave unexplained."""
    totals, cpu = run.trace.totals, run.strings.find("cpu")
    totals = totals.take((totals.allocated >= 0) & (totals.device != cpu))
    accelerators = np.unique(np.append(totals.device, rows.device[rows.device != cpu]))
    # Shapes name no device. So estimated tensors cannot be placed if there are several
    # accelerators, or in a GPU run that has only CPU memory events.
    if not len(accelerators) and not run.trace.has(Evidence.KERNELS):
        if not estimate.is_confirmed:  # no allocator total bounds the error on the CPU
            return rows
        return rows.concat(_estimated(run, estimate, rows, cpu, room=NEVER))
    for device in np.unique(totals.device).tolist():
        counted, known = totals.take(totals.device == device), rows.take(rows.device == device)
        unexplained = counted.allocated - level_at(known, counted.time)
        if len(accelerators) == 1:
            added = _estimated(run, estimate, known, device, room=max(int(unexplained.min()), 0))
            rows, unexplained = rows.concat(added), unexplained - level_at(added, counted.time)
        rows = rows.concat(untraced_rows(run, device, counted.time, unexplained.clip(0)))
    return rows


def untraced_rows(run: RunIndex, device: int, time: Ints, level: Ints) -> Rows:
    """Returns one row for the minimum of `level`, and one for each interval above the minimum."""
    floor, changes = level.min(), np.flatnonzero(run_starts(level))
    later = time[changes[1:]]
    rows = inferred_rows(
        device=device,
        bytes=np.append(floor, level[changes] - floor),
        start=np.append([BEFORE, BEFORE], later),
        end=np.concatenate([[NEVER], later, [NEVER]]),
        category=run.strings.code(Category.UNTRACED),
        reason=run.strings.code("counted in the allocator's total, but described by no event"),
    )
    return rows.take(rows.bytes > 0)


def _estimated(
    run: RunIndex, estimate: PreexistingEstimate, known: Rows, device: int, room: int
) -> Rows:
    """Returns a row for each estimated tensor that fits in `room` and is not among `known`."""
    has_shapes = has_input_shapes(run)
    # Block sizes are weaker evidence than shapes, and may only divide up an allocator's total.
    has_sizes = run.trace.has(Evidence.OPERATORS) and room < NEVER
    # With tensor ids or a live-tensor scan, the weights have rows already.
    has_sizes &= not run.has_tensor_ids and not run.trace.has(Evidence.LIVE_SCAN)
    if not (has_shapes or has_sizes):
        return Rows.of()

    def is_usable(weight: Weight) -> bool:
        return bool(weight.shape) if has_shapes else weight.is_trained and weight.device == device

    # Weights and state of a size that is allocated and freed again are offloaded, and have rows.
    transient = known.take((known.made > 0) & (known.end < NEVER))
    offloaded = {
        each: np.unique(transient.bytes[transient.category == run.strings.find(each)])
        for each in (Category.PARAMETER, Category.OPTIMIZER_STATE)
    }
    code, kept, covered = run.strings.code, [], _covered(run, known)
    for tensor in _tensors(run, estimate, is_usable):
        sizes = offloaded.get(tensor.category, np.zeros(0, np.int64))
        if len(sizes) and could_be_rounded_from(sizes, np.array([tensor.bytes])).any():
            continue
        if covered[tensor.category] >= tensor.bytes:
            covered[tensor.category] -= tensor.bytes
        elif tensor.bytes <= room:
            kept.append(tensor)
            room -= tensor.bytes
    return inferred_rows(
        bytes=[each.bytes for each in kept],
        device=device,
        start=BEFORE,
        end=[each.end for each in kept],
        category=[code(each.category) for each in kept],
        reason=[code(REASONS[each.category]) for each in kept],
        module=[each.module for each in kept],
        shape=[code(str(list(each.shape.shape))) if each.shape else NONE for each in kept],
        dtype=[code(dtype_name(each.shape.dtype)) if each.shape else NONE for each in kept],
    )


def _tensors(
    run: RunIndex, estimate: PreexistingEstimate, is_usable: Callable[[Weight], bool]
) -> Iterator[_Tensor]:
    """Yields the most certain tensors first, since an accelerator's total may not fit them all."""

    def like(weight: Weight, category: Category, end: int = NEVER) -> _Tensor:
        return _Tensor(category, weight.bytes, weight.shape, weight.module, end)

    weights = list(filter(is_usable, estimate.weights))
    if not weights:
        return
    # Without stacks, each call of a frozen layer looks like another layer.
    has_stacks = len(run.trace.calls) > 0
    yield from (like(each, Category.PARAMETER) for each in weights if each.is_trained or has_stacks)
    yield from (like(each, Category.GRADIENT) for each in weights if each.gradient_end == NEVER)
    yield from (
        like(each, Category.GRADIENT) for each in filter(is_usable, estimate.other_gradients)
    )
    for weight in weights:
        if weight.is_trained:
            yield from [like(weight, Category.OPTIMIZER_STATE)] * estimate.state_tensors
        if weight.gradient_end is not None and weight.gradient_end < NEVER:
            yield like(weight, Category.GRADIENT, weight.gradient_end)
    if not has_stacks:
        yield from (like(each, Category.PARAMETER) for each in weights if not each.is_trained)
    yield from (_Tensor(Category.INPUT, shape.bytes, shape) for shape in _batch(run))


def _batch(run: RunIndex) -> Iterator[TensorShape]:
    """Yields the input of the first layer, and the target of the first loss."""
    trace, ops, allocations = run.trace, run.trace.ops, run.trace.allocations
    in_forward = (run.phases.of_op == FORWARD) & (ops.dtypes >= 0)
    is_layer = trace.strings.where(ops.name, operators.weight_positions)
    for layer in np.flatnonzero(in_forward & is_layer)[:1].tolist():
        weights = operators.weight_positions(trace.strings.text(ops.name[layer]))
        data = [tensor for at, tensor in arguments(run, layer).items() if at not in weights][:1]
        # A tensor that forward allocated just before its first layer has a row already.
        is_made = (run.lifetimes.phase == FORWARD) & (allocations.start < ops.start[layer])
        is_made &= run.usage.made_by(ops_named(trace, operators.ANY))
        yield from (tensor for tensor in data if tensor.bytes not in allocations.bytes[is_made])
    is_loss = ops_named(trace, operators.LOSSES) & (ops.call < 0)
    for loss in np.flatnonzero(in_forward & is_loss)[:1].tolist():
        if target := arguments(run, loss).get(1):
            yield target


def _covered(run: RunIndex, known: Rows) -> dict[Category, int]:
    """Returns, by category, the bytes of `known` rows that estimated rows would count again."""
    spans = run.phases.spans
    first_forward = spans.start[spans.name == FORWARD][:1]
    own = {each: known.take(known.category == run.strings.find(each)) for each in REASONS}
    gradients = own[Category.GRADIENT]
    return {
        **{each: int(rows.bytes[rows.end == NEVER].sum()) for each, rows in own.items()},
        Category.GRADIENT: int(gradients.bytes[gradients.start == BEFORE].sum()),
        Category.INPUT: int(level_at(own[Category.INPUT], first_forward).sum()),
    }


def inferred_rows(**columns: ArrayLike) -> Rows:
    return Rows.of(origin=Origin.INFERRED, saved=0, made=0, last_use=BEFORE, **columns)
