"""The notes that tell users what the labels cannot show."""

from collections.abc import Iterator

import numpy as np

from memprof.graph.kept_by_profiler import may_hide_kept_tensors, maybe_kept_by_profiler
from memprof.graph.matching import is_in, scopes_named
from memprof.graph.run_index import RunIndex
from memprof.inference.preexisting.estimate import PreexistingEstimate
from memprof.inference.preexisting.untraced import untraced_notes
from memprof.inference.table import Rows, level_at
from memprof.semantics import trace_patterns
from memprof.trace import BEFORE, Category, Evidence, Mask, Origin, Trace
from memprof.units import format_size, is_significant

_WITHOUT_HOLDERS = (
    "This recording does not say who holds each tensor, so findings leave out views, cycles and "
    "unused memory. memprof.record() and `memprof run` find holders."
)
_LABELLED_BY_SIZE = (Category.PARAMETER, Category.GRADIENT, Category.OPTIMIZER_STATE)
_FEW_KINDS = "Findings can only be leaks, old gradients and key-value caches, and name no holders."


def notes_on(
    run: RunIndex, estimate: PreexistingEstimate, rows: Rows, inferred_ends: Mask, caught: int
) -> Iterator[str]:
    yield from notes_on_labels(run, estimate, rows)
    yield from _notes_on_lifetimes(run, rows, inferred_ends, caught)
    yield from untraced_notes(run, rows)


def notes_on_labels(run: RunIndex, estimate: PreexistingEstimate, rows: Rows) -> Iterator[str]:
    """Yields the notes about categories and preexisting memory, which do not affect leaks."""
    trace, strings = run.trace, run.strings
    is_exported = trace.has(Evidence.ADDRESSES) and not trace.has(Evidence.LIVE_PROCESS)
    lists_blocks = trace.has(Evidence.ALLOCATOR_HISTORY)
    if is_exported:
        clues = "shapes" if (trace.ops.shapes >= 0).any() else "sizes"
        yield (
            f"This file has no tensor ids, so categories are inferred from lifetimes, scopes and "
            f"{clues}. {_FEW_KINDS} memprof.record() gives exact categories, and every finding."
        )
    elif trace.has(Evidence.TIMES) and not trace.has(Evidence.HOLDERS):
        yield (
            _WITHOUT_HOLDERS
            if run.has_tensor_ids
            else f"{_FEW_KINDS} Use memprof.record() to get every kind of finding."
        )
    if lists_blocks and not len(trace.frames) and len(trace.ops):
        yield "This snapshot has no stacks, so it cannot tell forward from backward."
    if trace.has(Evidence.ADDRESSES) and not (lists_blocks or trace.has(Evidence.LIVE_SCAN)):
        counted = set(trace.totals.device[trace.totals.allocated >= 0].tolist())
        accelerators = set(np.unique(rows.device).tolist()) - {strings.find("cpu")}
        if accelerators - counted:
            yield "There are no allocator totals, so memory from before the recording is missing."
        elif not accelerators:
            shown = (
                "an operator, module or optimizer refers to it"
                if run.has_tensor_ids
                else "input shapes show it"
            )
            yield (
                f"CPU memory from before the recording is counted only if {shown}. "
                "memprof.record() counts every live tensor."
            )
            yield from _weights_left_out(run, estimate)
    if not len(trace.calls):
        yield from _weights_by_order(run, estimate, rows)
    if is_exported:
        yield from _labelled_by_size(run, rows)


def _notes_on_lifetimes(
    run: RunIndex, rows: Rows, inferred_ends: Mask, caught: int
) -> Iterator[str]:
    trace, strings = run.trace, run.strings
    yield from kept_by_profiler(run, rows)
    if caught:
        yield (
            f"A library worked around {caught} failed allocation(s), as cuDNN does by trying "
            "another algorithm. The run continued, perhaps more slowly."
        )
    if inferred_ends.any():
        yield (
            f"The allocator did not report when {int(inferred_ends.sum())} allocation(s) were "
            f"freed ({format_size(int(trace.allocations.bytes[inferred_ends].sum()))} in all); "
            "those times are inferred."
        )
    for device in np.unique(trace.totals.device).tolist():
        totals = trace.totals.take((trace.totals.device == device) & (trace.totals.allocated >= 0))
        own = rows.take(rows.device == device)
        if device == strings.find("cpu") or not len(totals):
            continue
        if (excess := int((level_at(own, totals.time) - totals.allocated).max())) > 0:
            yield (
                f"On {strings.text(device)}, tensors add up to {format_size(excess)} more than "
                "the allocator's total: some live outside it, or their frees went unreported."
            )
    if _replays_graphs(trace):
        yield (
            "This run uses CUDA graphs. Replaying one reports no memory events, and its pool stays "
            "reserved: a graph's memory use shows only where the graph was captured."
        )


def kept_by_profiler(run: RunIndex, rows: Rows, any_size: bool = False) -> Iterator[str]:
    """Yields a note if the profiler may have kept tensors alive. With `any_size`, it does so even
    if they are too small to change the peak."""
    is_suspect = maybe_kept_by_profiler(run)
    if not (is_suspect.any() or may_hide_kept_tensors(run)):
        return
    own, find = rows.take(np.arange(len(is_suspect))), run.strings.find
    is_in_last_step = own.step == run.steps.spans.name[-1]
    is_state = np.isin(own.category, (find(Category.PARAMETER), find(Category.OPTIMIZER_STATE)))
    is_state |= (own.category == find(Category.GRADIENT)) & is_in_last_step
    is_between = ~is_in_last_step & (own.step > run.steps.spans.name[0])
    is_left = run.lifetimes.is_never_freed & ~is_state & is_between
    size, left = int(own.bytes[is_suspect & ~is_state].sum()), int(own.bytes[is_left].sum())
    peak = int(level_at(rows, rows.start).max()) if size or left else 0
    if is_significant(size, peak) or (any_size and size):
        yield (
            f"The profiler itself may have kept about {format_size(size)} alive, in dead "
            "torch.func wrappers or sparse tensors. The peak is then too high, and those tensors "
            "are not reported as a leak, though one may be among them. Record with "
            "memprof.record(), or with record_shapes=False."
        )
    elif is_significant(left, peak) and may_hide_kept_tensors(run):
        yield (
            f"Steps between the first and the last left {format_size(left)} that was never freed. "
            "If they use torch.func or sparse tensors, the profiler itself may have kept that, and "
            "the peak is too high. Record with memprof.record(), or with record_shapes=False."
        )


def _weights_by_order(run: RunIndex, estimate: PreexistingEstimate, rows: Rows) -> Iterator[str]:
    is_estimated = (rows.origin == Origin.INFERRED) & (rows.shape >= 0)
    is_estimated &= rows.category == run.strings.find(Category.PARAMETER)
    size = int(rows.bytes[is_estimated].sum())
    if size and is_significant(size - estimate.bytes_with_shapes(only_trained=True), size):
        yield (
            "Without stacks, frozen weights are counted from the order of the layers. "
            "Shared weights are counted once per layer, and an output layer is assumed to be tied "
            "to an embedding of the same shape. Record with with_stack=True to tell layers apart."
        )


def _labelled_by_size(run: RunIndex, rows: Rows) -> Iterator[str]:
    is_state = np.isin(rows.category, list(map(run.strings.find, _LABELLED_BY_SIZE)))
    by_size = is_state & (rows.start == BEFORE) & (rows.frame < 0) & (rows.shape < 0)
    size, preexisting = (int(rows.bytes[own].sum()) for own in (by_size, rows.start == BEFORE))
    if is_significant(size, preexisting):
        yield (
            f"{format_size(size)} from before the recording is labelled "
            "by block sizes alone. A copy of the model (such as an EMA or a reference model), or a "
            "cache with a weight's size, can be mistaken for weights, gradients or optimizer state."
        )


def _weights_left_out(run: RunIndex, estimate: PreexistingEstimate) -> Iterator[str]:
    if run.trace.has(Evidence.KERNELS) or run.has_tensor_ids or estimate.is_confirmed:
        return
    if size := estimate.bytes_with_shapes():
        yield (
            f"The layers received {format_size(size)} of weights, which are not counted in the "
            "peak: a single pass without stacks does not show that they stay allocated. "
            "Record with with_stack=True."
        )


def _replays_graphs(trace: Trace) -> bool:
    return bool(
        len(scopes_named(trace, trace_patterns.GRAPH_LAUNCH))
        or is_in(trace, trace_patterns.GRAPH_CODE).any()
        or trace.blocks.is_private.max(initial=0) > 0
    )
