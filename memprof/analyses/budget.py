"""Checks a run against limits on its memory."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from memprof.analyses.counters import counted_bytes, counted_peak
from memprof.analyses.devices import choose, devices, rows_on
from memprof.analyses.evidence import require_times
from memprof.analyses.peak import Peak, find_peak
from memprof.analyses.whole_run import ongoing_growth
from memprof.errors import InputError
from memprof.inference import AllocationTable
from memprof.trace import Category, Evidence
from memprof.trace.names import TOTAL
from memprof.units import format_size


@dataclass(frozen=True, eq=False)
class Check:
    name: str  # TOTAL, or a category
    limit: int
    peak: Peak  # of that category alone
    bytes: int  # exceeds `peak.bytes` if the allocator counted more outside the recording

    @property
    def passed(self) -> bool:
        return self.bytes <= self.limit


def check(table: AllocationTable, limits: Mapping[str, int], device: object = None) -> list[Check]:
    """Compares each limit with the highest point of its own category, which need not be at the
    overall peak."""
    require_times(table)
    name = choose(table, device)
    rows = rows_on(table, name)
    require_categories(limits, table.strings.decode(np.unique(rows.category)))
    checks = []
    for subject, limit in limits.items():
        own = rows if subject == TOTAL else rows.take(rows.category == table.strings.find(subject))
        peak = find_peak(table, name, own)
        size = run_peak(peak) if subject == TOTAL else peak.bytes
        checks.append(Check(subject, limit, peak, size))
    return checks


def run_peak(recorded: Peak) -> int:
    """Returns the larger of the recorded peak and the whole run's peak by the allocator's
    counters."""
    return max(recorded.bytes, counted_bytes(recorded._table, recorded.device))


def require_categories(limits: Mapping[str, int], own_labels: list[str]) -> None:
    known = list(dict.fromkeys([*map(str, Category), *own_labels]))
    if unknown := [name for name in limits if name not in (TOTAL, *known)]:
        hint = " Weights are 'parameter'." * unknown[0].lower().startswith("weight")
        raise InputError(f"{unknown[0]!r} is not a category.{hint} Use one of: {', '.join(known)}.")


def without_unused_preexisting(table: AllocationTable) -> AllocationTable:
    """Drops allocations that predate the window and are not used in it, such as other tests'
    tensors."""
    rows = table.rows
    return replace(table, rows=rows.take((rows.made > 0) | (rows.last_user >= 0)))


def caveat(table: AllocationTable, limit: int, device: object = None) -> str | None:
    """Returns the reason that a peak within `limit` would not prove that the run fits, or None."""
    if table.has_failed:
        return "the run ran out of memory, so its true peak is unknown. See `memprof summary`."
    if (simulation := table.trace.simulation) and simulation.omitted_parts:
        return f"the simulation did not reach {'; or '.join(simulation.omitted_parts)}."
    if table.trace.has(Evidence.KERNELS) and device is None and devices(table) == ["cpu"]:
        return "it ran on a GPU, but has only CPU memory. Pass --device cpu to check that."
    name = choose(table, device)
    is_counted = counted_peak(table, name) is not None
    if not is_counted and name != "cpu" and table.is_whole and len(table.trace.readings):
        return (
            f"{name} has no counters, so its memory outside the recorded steps is unknown. "
            "Check a recording by memprof.record() instead."
        )
    trends = () if is_counted else ongoing_growth(table, name)
    for rate, missed, reach, unit, flag in trends:
        if reach > limit:
            return (
                f"memory was still growing by {format_size(rate)} a {unit}, which would pass the "
                f"limit in the {missed:,} that were not recorded. Record the end with {flag}."
            )
    return table.trace.caveat
