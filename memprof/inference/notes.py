"""The notes that tell users what the labels cannot show."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from memprof.graph.matching import is_in, scopes_named
from memprof.graph.run_index import RunIndex
from memprof.inference.kept_by_profiler import may_hide_kept_tensors, maybe_kept_by_profiler
from memprof.inference.preexisting.estimate import PreexistingEstimate
from memprof.inference.preexisting.untraced import untraced_notes
from memprof.inference.table import Rows, level_at
from memprof.semantics import trace_patterns
from memprof.text import listed
from memprof.trace import BEFORE, Affects, Category, Evidence, Ints, Mask, Note, Origin, Trace
from memprof.units import format_size, is_significant

_WITHOUT_HOLDERS = (
    "Findings leave out views, cycles and unused memory, since who holds each tensor was not "
    "recorded."
)
_NO_STACKS = "This snapshot has no stacks, so it cannot tell forward from backward."
_GRAPHS = (
    "This run uses CUDA graphs, whose memory shows only where they were captured, and not where "
    "they are replayed."
)
_RECORD_EXACTLY = "Record with memprof.record(), or with record_shapes=False."
_LABELLED_BY_SIZE = (Category.PARAMETER, Category.GRADIENT, Category.OPTIMIZER_STATE)


def notes_on(
    run: RunIndex, estimate: PreexistingEstimate, rows: Rows, inferred_ends: Mask, is_caught: Mask
) -> Iterator[Note]:
    yield from notes_on_labels(run, estimate, rows)
    yield from kept_by_profiler(run, rows)
    yield from _caught_failures(run, is_caught)
    yield from _inferred_frees(run, inferred_ends)
    accelerators = [name for name, _ in _devices(run, rows.device) if name != "cpu"]
    if _replays_graphs(run.trace):
        yield from [Note(_GRAPHS, device=name) for name in accelerators] or [Note(_GRAPHS)]
    for name, is_own in _devices(run, rows.device):
        own = rows.take(is_own)
        yield from _above_total(run, own, name)
        yield from untraced_notes(run, own, name)


def _devices(run: RunIndex, column: Ints) -> Iterator[tuple[str, Mask]]:
    """Yields the name of each device in the column, and a mask of its rows."""
    for code in np.flatnonzero(np.bincount(column[column >= 0])).tolist():
        yield run.strings.texts[code], column == code


def notes_on_labels(run: RunIndex, estimate: PreexistingEstimate, rows: Rows) -> Iterator[Note]:
    """Yields the notes about categories and preexisting memory, which do not affect leaks."""
    trace = run.trace
    is_inferred = trace.has(Evidence.ADDRESSES) and not run.has_tensor_ids
    lists_blocks = trace.has(Evidence.ALLOCATOR_HISTORY)
    if trace.has(Evidence.TIMES) and (text := _limits_of_findings(run)):
        cause = "This trace has no tensor ids, so categories are inferred. " * is_inferred
        yield Note(cause + text, Affects.BREAKDOWN)
    if lists_blocks and not len(trace.frames) and len(trace.ops):
        yield Note(_NO_STACKS, Affects.BREAKDOWN)
    if trace.has(Evidence.ADDRESSES) and not (lists_blocks or trace.has(Evidence.LIVE_SCAN)):
        yield from _preexisting_left_out(run, estimate, rows)
    if not len(trace.calls):
        yield from _weights_by_order(run, estimate, rows)
    if is_inferred:
        yield from _labelled_by_size(run, rows)


def _limits_of_findings(run: RunIndex) -> str | None:
    trace = run.trace
    is_own_recording = trace.has(Evidence.LIVE_SCAN)  # only memprof's recorders make that scan
    if not run.has_tensor_ids:
        kinds = ["leaks", "old gradients", "key-value caches", "fragmentation"]
        kinds += ["peaks outside the steps"] * trace.has(Evidence.LIVE_PROCESS)
        remedy = "record_shapes=True" if is_own_recording else "memprof.record()"
        return f"Findings cover only {listed(kinds)}. For all, use {remedy}."
    if trace.has(Evidence.HOLDERS):
        return None
    remedy = "Record it again." if is_own_recording else "Use memprof.record() or `memprof run`."
    return f"{_WITHOUT_HOLDERS} {remedy}"


def _preexisting_left_out(
    run: RunIndex, estimate: PreexistingEstimate, rows: Rows
) -> Iterator[Note]:
    totals = run.trace.totals
    counted = [name for name, _ in _devices(run, totals.device[totals.allocated >= 0])]
    accelerators = [name for name, _ in _devices(run, rows.device) if name != "cpu"]
    for name in accelerators:
        if name not in counted:
            text = (
                f"{name} has no allocator totals, so memory from before the recording is missing."
            )
            yield Note(text, device=name)
    if not accelerators:
        shown = "the recorded code uses it" if run.has_tensor_ids else "input shapes show it"
        yield Note(f"CPU memory from before the recording is counted only if {shown}.")
        yield from _weights_left_out(run, estimate)


def _caught_failures(run: RunIndex, is_caught: Mask) -> Iterator[Note]:
    for name, count in Counter(run.strings.decode(run.trace.ooms.device[is_caught])).items():
        text = f"A library such as cuDNN worked around {count} failed allocation(s), which is slow."
        yield Note(text, Affects.BREAKDOWN, device=name)


def _inferred_frees(run: RunIndex, inferred_ends: Mask) -> Iterator[Note]:
    allocations = run.trace.allocations.take(inferred_ends)
    for name, is_own in _devices(run, allocations.device):
        size = int(allocations.bytes[is_own].sum())
        text = (
            f"The frees of {int(is_own.sum())} allocation(s) on {name}, {format_size(size)} in "
            "all, were not reported, so their times are inferred."
        )
        yield Note(text, bytes=size, device=name)


def _above_total(run: RunIndex, own: Rows, device: str) -> Iterator[Note]:
    totals = run.trace.totals
    is_counted = (totals.device == run.strings.find(device)) & (totals.allocated >= 0)
    if device == "cpu" or not is_counted.any():
        return
    levels = level_at(own, totals.time[is_counted])
    if (excess := int((levels - totals.allocated[is_counted]).max())) > 0:
        text = (
            f"On {device}, tensors add up to {format_size(excess)} more than the allocator's "
            "total: some live outside it, or their frees went unreported."
        )
        yield Note(text, bytes=excess, device=device)


def kept_by_profiler(run: RunIndex, rows: Rows, any_size: bool = False) -> Iterator[Note]:
    """Yields a note if the profiler may have kept tensors alive. With `any_size`, it does so even
    if they are too small to change the peak."""
    may_be_kept = maybe_kept_by_profiler(run)
    if not (may_be_kept.any() or may_hide_kept_tensors(run)):
        return
    own, find = rows.take(np.arange(len(may_be_kept))), run.strings.find
    is_in_last_step = own.step == run.steps.spans.name[-1]
    is_state = np.isin(own.category, (find(Category.PARAMETER), find(Category.OPTIMIZER_STATE)))
    is_state |= (own.category == find(Category.GRADIENT)) & is_in_last_step
    is_between = ~is_in_last_step & (own.step > run.steps.spans.name[0])
    is_left = run.lifetimes.is_never_freed & is_between
    for name, is_own in _devices(run, own.device):
        size, left = (int(own.bytes[m & is_own & ~is_state].sum()) for m in (may_be_kept, is_left))
        if not (size or left):
            continue
        on_device = rows.take(rows.device == find(name))
        peak = int(level_at(on_device, on_device.start).max())
        if is_significant(size, peak) or (any_size and size):
            text = (
                f"The profiler itself may have kept about {format_size(size)} alive on {name}, in "
                "torch.func wrappers or sparse tensors. The peak is then too high, and a leak "
                f"among them is not reported. {_RECORD_EXACTLY}"
            )
            yield Note(text, bytes=size, device=name)
        elif is_significant(left, peak) and may_hide_kept_tensors(run):
            text = (
                f"Steps left {format_size(left)} on {name} that was never freed. If they use "
                "torch.func or sparse tensors, the profiler itself may have kept that, and the "
                f"peak is too high. {_RECORD_EXACTLY}"
            )
            yield Note(text, bytes=left, device=name)


def _weights_by_order(run: RunIndex, estimate: PreexistingEstimate, rows: Rows) -> Iterator[Note]:
    is_estimated = (rows.origin == Origin.INFERRED) & (rows.shape >= 0)
    is_estimated &= rows.category == run.strings.find(Category.PARAMETER)
    size = int(rows.bytes[is_estimated].sum())
    if size and is_significant(size - estimate.bytes_with_shapes(only_trained=True), size):
        text = (
            "Frozen weights are estimated: shared ones are counted once per layer, and an output "
            "layer is assumed to be tied to its embedding. Record with with_stack=True."
        )
        for name, _ in _devices(run, rows.device[is_estimated]):
            # An accelerator's peak is the allocator's total, whatever its labels.
            yield Note(text, Affects.PEAK if name == "cpu" else Affects.BREAKDOWN, device=name)


def _labelled_by_size(run: RunIndex, rows: Rows) -> Iterator[Note]:
    rows = rows.take(rows.start == BEFORE)
    is_state = np.isin(rows.category, list(map(run.strings.find, _LABELLED_BY_SIZE)))
    by_size = is_state & (rows.frame < 0) & (rows.shape < 0)
    for name, is_own in _devices(run, rows.device):
        size = int(rows.bytes[by_size & is_own].sum())
        if is_significant(size, int(rows.bytes[is_own].sum())):
            text = (
                f"{format_size(size)} on {name} is labelled by block sizes alone, so a copy of the "
                "model or a cache can be mistaken for weights, gradients or optimizer state."
            )
            yield Note(text, Affects.BREAKDOWN, size, name)


def _weights_left_out(run: RunIndex, estimate: PreexistingEstimate) -> Iterator[Note]:
    if run.trace.has(Evidence.KERNELS) or run.has_tensor_ids or estimate.is_confirmed:
        return
    if size := estimate.bytes_with_shapes():
        text = (
            f"The peak leaves out {format_size(size)} of weights, since one pass without stacks "
            "does not show that they stay allocated. Record with with_stack=True."
        )
        yield Note(text, bytes=size)


def _replays_graphs(trace: Trace) -> bool:
    return bool(
        len(scopes_named(trace, trace_patterns.GRAPH_LAUNCH))
        or is_in(trace, trace_patterns.GRAPH_CODE).any()
        or trace.blocks.is_private.max(initial=0) > 0
    )
