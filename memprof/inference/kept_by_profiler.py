"""Finds memory in a file that the profiler itself may have kept alive.

With `record_shapes=True`, a plain profiler keeps the tensors inside `torch.func` wrappers and
compressed sparse tensors until it stops. A file does not say which tensors those were, nor when
they would have been freed.
"""

import numpy as np

from memprof.graph.matching import ops_named, under
from memprof.graph.run_index import RunIndex
from memprof.semantics.trace_patterns import FUNC_TRANSFORM, MAKES_COMPRESSED_SPARSE
from memprof.trace import BEFORE, Evidence, Mask, pick
from memprof.trace.columns import mask_of, scatter_max


def may_hide_kept_tensors(run: RunIndex) -> bool:
    """Whether the profiler recorded inputs, but the trace has only their shapes, and so cannot
    identify the tensors that the profiler kept."""
    return not run.has_tensor_ids and bool((run.trace.ops.shapes >= 0).any())


def maybe_kept_by_profiler(run: RunIndex) -> Mask:
    """For each allocation, whether the profiler may be the reason that it was never freed."""
    trace, lifetimes = run.trace, run.lifetimes
    is_never_freed = lifetimes.is_never_freed & ~lifetimes.is_preexisting
    in_transform = under(trace, FUNC_TRANSFORM)
    is_from_transform = pick(in_transform, run.places.made_at, False)
    is_from_transform |= pick(in_transform, trace.allocations.frame, False)
    is_wrapping = pick(in_transform, trace.ops.frame, False)
    if run.has_tensor_ids and is_wrapping.any():
        # The reader may have corrected these lifetimes. If it did not, most tensors that the
        # transforms used are never freed, and have no holder.
        is_used = run.usage.used_by(is_wrapping) & ~lifetimes.is_preexisting & ~lifetimes.is_scratch
        if 2 * (is_used & is_never_freed).sum() > is_used.sum():
            holds = trace.holds
            is_late = holds.time > run.usage.last_time[holds.allocation]
            is_wrapped = is_from_transform | (is_used & (trace.has(Evidence.HOLDERS)))
            return (
                is_never_freed
                & is_wrapped
                & ~mask_of(holds.allocation[is_late], len(is_never_freed))
            )
    if not may_hide_kept_tensors(run):
        return np.zeros_like(is_never_freed)
    is_sparse = ops_named(trace, MAKES_COMPRESSED_SPARSE)
    is_sparse |= pick(is_sparse, run.autograd.node, False)
    is_kept = is_never_freed & (is_from_transform | run.usage.made_by(is_sparse))
    if not is_kept.any():
        return is_kept
    # A transform also wraps its arguments, which are allocated earlier in the step.
    start, calls = trace.allocations.start, trace.ops.start[is_wrapping | is_sparse]
    step, called_in = run.steps.at(start) + 1, run.steps.at(calls) + 1
    last_call = scatter_max(called_in, calls, int(np.append(step, called_in).max()) + 1, BEFORE)
    found: Mask = is_kept | (is_never_freed & (start < last_call[step]))
    return found
