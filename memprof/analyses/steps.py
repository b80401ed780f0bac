"""The memory of each step."""

import numpy as np
import pandas as pd

from memprof.analyses.dataframes import TEXT
from memprof.analyses.devices import choose, rows_on
from memprof.analyses.evidence import require_times
from memprof.analyses.gap_compression import unrecorded
from memprof.analyses.peak import phases_at
from memprof.analyses.scans import is_scan
from memprof.analyses.timeline import totals
from memprof.inference import AllocationTable
from memprof.trace import NEVER, NONE, pick


def step_table(table: AllocationTable, device: object = None) -> pd.DataFrame:
    """Returns a row for each step. Its peak is that of `window` for the step."""
    require_times(table)
    rows, steps = rows_on(table, choose(table, device)), table.steps
    time, level = totals(rows, table.start)
    # A step's span also covers the unrecorded gap that follows it.
    gaps = unrecorded(table)
    next_gap = np.append(gaps.start, NEVER)[np.searchsorted(gaps.end, steps.start + 1)]
    end = np.minimum(steps.end, next_gap).clip(steps.start + 1)
    first, last, stop = (
        np.searchsorted(time, each).clip(1) for each in (steps.start + 1, end, steps.end)
    )
    bounds = zip((first - 1).tolist(), np.maximum(stop, first).tolist(), strict=True)
    peak = np.array([low + level[low:high].argmax() for low, high in bounds], np.int64)
    numbers = table.trace.steps.number
    in_script = pick(numbers, np.where(steps.name < len(numbers), steps.name, NONE))
    is_scanned = is_scan(table.trace)[table.trace.gaps.window_at(steps.start)]
    columns = {
        "peak_bytes": level[peak],
        "phase": pd.array(phases_at(table, rows, np.maximum(time[peak], steps.start)), TEXT),
        "start_bytes": level[first - 1],
        "end_bytes": level[last - 1],
        "duration_ns": pd.arrays.IntegerArray(
            end - steps.start, is_scanned | (not table.trace.has_clock)
        ),
        "script_step": pd.arrays.IntegerArray(in_script, in_script == NONE),
        "start_ns": steps.start,
        "end_ns": end,
    }
    return pd.DataFrame(columns, pd.Index(steps.name, name="step"))
