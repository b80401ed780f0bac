"""Compresses unrecorded gaps for charts. A gap may last for hours, so each gets the same narrow
width."""

from dataclasses import replace

import numpy as np

from memprof.inference import AllocationTable
from memprof.trace import Gaps
from memprof.trace.clock import retimed, time_map_without

_GAP_SHARE, _ALL_GAPS_SHARE = 0.05, 0.3  # of the recorded time
_TIMED = ("rows", "phases", "steps", "scopes", "gaps", "totals", "ooms")


def with_compressed_gaps(table: AllocationTable) -> AllocationTable:
    """Returns the table with its gaps compressed. Steps after the last recorded one become a gap
    too."""
    gaps, later = table.gaps, _steps_after(table)
    if not len(gaps) and not later:
        return table
    recorded = table.end - table.start - int((gaps.end - gaps.start).sum())
    width = int(recorded * min(_GAP_SHARE, _ALL_GAPS_SHARE / max(len(gaps), 1))) + 1
    warp = time_map_without(np.minimum(gaps.start + width, gaps.end), gaps.end)
    tables = {name: retimed(getattr(table, name), warp) for name in _TIMED}
    # The live-tensor scan at a failure is a single moment, which needs some width to be visible.
    end = int(np.append(tables["gaps"].end + width, warp(np.array([table.end]))).max())
    if later:
        tables["gaps"] = tables["gaps"].concat(Gaps.of(start=[end], end=end + width, steps=later))
        end += width
    return replace(table, end=end, step_ends=warp(table.step_ends), **tables)


def _steps_after(table: AllocationTable) -> int:
    iterations, steps = table.trace.iterations, table.trace.steps
    own = iterations.take(iterations.loop == 0)
    if not (len(own) and len(steps) and table.is_whole):
        return 0
    return max(int(own.step[-1] + own.missed[-1] - steps.number[-1]), 0)
