"""Estimating when memory would have been freed that only the profiler kept.

A wrapper is a tensor that has other tensors as members, as do those of `torch.func` and
compressed sparse ones. The profiler's weak reference to a dead wrapper keeps its members allocated.
`recording/weak_references.py` prevents that, but not for a profiler that ran without it.
"""

import ctypes
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from memprof.trace import BEFORE, NEVER, Ints, Mask, Origin, Trace, pick
from memprof.trace.columns import group_ids, mask_of, scatter_max
from memprof.units import format_size, matters

# The virtual tables of objects whose destructor has run already, by address.
destroyed_tables: set[int] = set()

_RELEASES_ITS_MEMBERS = (torch.sparse_coo, torch._mkldnn)  # type: ignore[attr-defined]
_REFERENCE_COUNT = 8  # its offset in a TensorImpl, after the address of the virtual table
_ESTIMATED = (
    "The profiler itself kept {} alive, in dead torch.func wrappers or sparse tensors. Each such "
    "tensor is counted until its last use, so the peak is an estimate that may be too low, and a "
    "leak shows only if its holder is still alive. On Linux x86-64, memprof.record() measures "
    "both."
)


def is_dead_wrapper(tensor: Any) -> bool:
    """For the profiler's description of an input without a storage. Its weak reference keeps the
    `TensorImpl` readable."""
    impl = tensor.impl_ptr
    if not impl or ctypes.c_uint32.from_address(impl + _REFERENCE_COUNT).value:
        return False
    table = _virtual_table(impl)
    if table in destroyed_tables or table == _plain_table():  # Python's subclasses are plain
        return False
    return tensor.layout not in _RELEASES_ITS_MEMBERS


def _virtual_table(impl: int) -> int:
    return ctypes.c_size_t.from_address(impl).value


@cache
def _plain_table() -> int:
    with torch._C.DisableTorchFunction():
        plain = torch.Tensor()
        return _virtual_table(plain._cdata)


def with_estimated_ends(trace: Trace, on_wrappers: Mask, held: list[int]) -> Trace:
    """Ends what dead wrappers may have kept at its last use, and says so in a note.

    `on_wrappers` marks the operators that were given one. `held` has the addresses that the program
    can still reach, which is how a real leak stays one.
    """
    made, uses = trace.allocations, trace.uses
    last_used = scatter_max(uses.allocation, trace.ops.end[uses.op], len(made), BEFORE)
    last_used = np.maximum(last_used, np.maximum(made.start, pick(trace.ops.end, made.op, BEFORE)))
    is_kept = _may_be_kept(trace, on_wrappers, last_used) & (last_used + 1 < trace.end)
    is_kept &= ~np.isin(made.address, held)
    if not is_kept.any():
        return trace
    end = np.where(is_kept, last_used + 1, made.end)
    allocated = trace.totals.allocated.copy()
    for device in np.unique(made.device[is_kept]).tolist():
        own = is_kept & (made.device == device)
        counted = (trace.totals.device == device) & (allocated >= 0)
        allocated[counted] -= _sum_until(end[own], made.bytes[own], trace.totals.time[counted])
    size = int(made.bytes[is_kept].sum())
    level = _sum_until(made.start, made.bytes, made.start) - _sum_until(end, made.bytes, made.start)
    note = _ESTIMATED.format(format_size(size))
    return replace(
        trace,
        allocations=made.replace(end=end),
        totals=trace.totals.replace(allocated=allocated),
        notes=(*trace.notes, note),
        caveat=trace.caveat or (note if matters(size, int(level.max())) else None),
    )


def _may_be_kept(trace: Trace, on_wrappers: Mask, last_used: Ints) -> Mask:
    """The results of operators on wrappers, and whatever a loop has made again since its last use.
    That can be any tensor, because a wrapper's member keeps the autograd graph behind it."""
    made = trace.allocations
    site, sites = group_ids(made.frame, pick(trace.ops.name, made.op), made.bytes)
    is_replaced = scatter_max(site, made.start, len(sites), BEFORE)[site] > last_used
    # On an accelerator, a result that is never used may be a library's workspace.
    on_cpu = made.device == trace.strings.find("cpu")
    is_tensor = on_cpu | mask_of(trace.uses.allocation, len(made))
    is_result = pick(on_wrappers, made.op, False) & is_tensor
    is_open = (made.origin == Origin.REPORTED) & (made.start > BEFORE) & (made.end == NEVER)
    found: Mask = is_open & ~mask_of(trace.roles.allocation, len(made)) & (is_result | is_replaced)
    return found


def _sum_until(moments: Ints, sizes: Ints, time: Ints) -> Ints:
    """For each time, the sum of the sizes whose moment is not after it."""
    order = np.argsort(moments, kind="stable")
    return np.append(0, np.cumsum(sizes[order]))[np.searchsorted(moments[order], time, "right")]
