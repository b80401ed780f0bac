"""The windows of a script's recording that are a single live-tensor scan, with no operators."""

import numpy as np

from memprof.inference import AllocationTable, Rows
from memprof.trace import Ints, Mask, Trace
from memprof.trace.columns import mask_of


def is_scan(trace: Trace) -> Mask:
    """For each window, whether it is only a scan."""
    has_operators = mask_of(trace.gaps.window_at(trace.ops.start), len(trace.gaps) + 1)
    return ~has_operators & (len(trace.steps) > 0)


def is_in_scan(trace: Trace, time: int) -> bool:
    return bool(is_scan(trace)[trace.gaps.window_at(np.array([time]))[0]])


def is_one_scan(table: AllocationTable) -> bool:
    """Whether a table covers only one scan, which has a moment but no duration."""
    first, last = table.trace.gaps.window_at(np.array([table.start, table.end - 1])).tolist()
    return first == last and is_in_scan(table.trace, table.start)


def has_clock(table: AllocationTable) -> bool:
    """Whether the differences between a table's times are real durations."""
    return table.trace.has_clock and not is_one_scan(table)


def window_ends(trace: Trace) -> Ints:
    """Returns the last moment of each window at which its surviving tensors are alive."""
    ends: Ints = np.append(trace.gaps.start, trace.end) - 1
    return ends


def only_scanned(trace: Trace, rows: Rows) -> Mask:
    """Marks the allocations that no profiler saw, so that nothing is known of their use."""
    profiled = np.append(0, np.cumsum(~is_scan(trace)))
    first, last = trace.gaps.window_at(rows.start), trace.gaps.window_at(rows.end)
    found: Mask = profiled[last + 1] == profiled[first]
    return found
