"""Notes on what a script did outside its recorded steps, from allocator counters and trends."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from memprof.analyses.counters import MIN_TREND_LENGTH, RunPeak, counted_growth, counted_peak
from memprof.analyses.devices import devices, is_host, rows_on
from memprof.analyses.growth import MIN_STEPS, growth_by_line
from memprof.analyses.peak import find_peak
from memprof.analyses.scans import is_in_scan
from memprof.analyses.timeline import totals
from memprof.inference import AllocationTable
from memprof.trace import NONE, Affects, Ints, Note
from memprof.trace.columns import scatter_max
from memprof.units import format_size as size
from memprof.units import is_significant

_SAME, _NEAR = 1.05, 1.25
_RECORD_LONGER = "--seconds 600"
_RECORD_THAT_PART = "memprof.record() around that part"


class Growth(NamedTuple):
    """Memory that was still growing when the recording of a loop stopped."""

    rate: int  # bytes per iteration
    missed: int  # iterations that were not recorded
    reach: int  # the peak, if growth continued at `rate`
    unit: str  # "step" or "call"
    flag: str  # the option that would record the loop's end


def ongoing_growth(table: AllocationTable, device: str) -> Iterator[Growth]:
    iterations = table.trace.iterations
    for loop in (
        np.unique(iterations.loop[iterations.missed > 0]).tolist() if table.is_whole else ()
    ):
        own = iterations.take(iterations.loop == loop)
        if len(own) < MIN_STEPS:
            continue
        kept = int(growth_by_line(table, device, own.time).bytes_per_step.sum())
        time, level = totals(rows_on(table, device), table.start)
        if rate := max(kept, _rise_of_peaks(time, level, own.time)):
            missed = int(own.missed[-1])
            last_steps = f"--skip {own.step[-1] + missed + 1 - MIN_STEPS}"
            reach = int(level[(time > own.time[0]) & (time <= own.time[-1])].max()) + rate * missed
            yield Growth(
                rate, missed, reach, *(("call", _RECORD_LONGER) if loop else ("step", last_steps))
            )


def with_run_notes(table: AllocationTable) -> AllocationTable:
    if not len(table.trace.steps) and not len(table.trace.readings):
        return table
    run_notes = [note for device in devices(table) for note in _notes(table, device)]
    return replace(table, notes=(*run_notes, *table.notes))


def _notes(table: AllocationTable, device: str) -> Iterator[Note]:
    peak, counted = find_peak(table, device), counted_peak(table, device)
    recorded = peak.bytes
    if (
        counted
        and not is_host(table, device)
        and is_significant(counted.bytes - recorded, recorded)
    ):
        is_near = is_in_scan(table.trace, peak.time_ns) and counted.bytes < recorded * _NEAR
        text = (
            f"The run's true peak on {device} is {size(counted.bytes)}. The live-tensor scan "
            f"that came closest to it shows {size(recorded)}."
            if is_near
            else _higher_peak(table, device, counted)
        )
        # The summary's headline has both figures, and scans are often this far apart.
        is_minor = is_near and counted.bytes < recorded * _SAME
        affects = Affects.NOTHING if is_minor else Affects.PEAK
        yield Note(text, affects, counted.bytes - recorded, device)
    elif counted and device != "cpu" and not table.is_simulated:
        text = f"The recording reaches the run's true peak on {device}, {size(counted.bytes)}."
        yield Note(text, Affects.NOTHING, device=device)
    # A simulation's verdict already includes the growth of the steps that it skips.
    trends = () if table.is_simulated else ongoing_growth(table, device)
    ongoing = [each for each in trends if is_significant(each.rate * each.missed, recorded)]
    for rate, missed, _, unit, flag in ongoing:
        text = (
            f"Memory on {device} was still growing by {size(rate)} a {unit} when recording "
            f"stopped. {missed:,} more {unit}(s) followed, which at that rate add "
            f"{size(rate * missed)}. Record the end with {flag}."
        )
        yield Note(text, bytes=rate * missed, device=device)
    is_recorded = any(each.unit == "step" for each in ongoing)
    if not (is_recorded and device == "cpu"):  # the notes above already cover that case
        yield from _slow_growth(table, device, is_recorded)


def _higher_peak(table: AllocationTable, device: str, counted: RunPeak) -> str:
    when, remedy = f"in the script's step {counted.step}", f"--skip {counted.step}"
    where = "outside what was recorded"
    if counted.step == NONE:
        when, remedy = "before the first step", _RECORD_THAT_PART
    elif counted.is_at_end and len(table.run_index.phases.updates) and not table.is_simulated:
        when, remedy = "after the last update of the weights", _RECORD_THAT_PART
    elif counted.step in table.trace.steps.number:
        where += " or on another thread"
        remedy += f" {_RECORD_LONGER}, or with memprof.record() on that thread"
    return (
        f"The run's true peak on {device} is {size(counted.bytes)}, {when}, {where}. "
        f"Record it with {remedy}."
    )


def _slow_growth(table: AllocationTable, device: str, is_recorded: bool) -> Iterator[Note]:
    growth, trace = counted_growth(table, device), table.trace
    if (
        growth is None
        or np.isin(np.arange(growth.since, growth.until + 1), trace.steps.number).all()
    ):
        return  # the recording shows all of it
    message = (
        f"Memory on {device} grew by {size(growth.bytes)} from the script's "
        f"step {growth.since} to {growth.until}, {size(growth.per_step)} a step."
    )
    is_shown = is_recorded or (trace.steps.number > growth.rises[0]).sum() >= MIN_STEPS - 1
    remedy = f" Record that with {growth.flags}."
    # The counted peak includes this growth. It gets no size, since a leak of any size matters.
    yield Note(message if is_shown else message + remedy, Affects.BREAKDOWN, device=device)


def _rise_of_peaks(time: Ints, level: Ints, ends: Ints) -> int:
    """Returns the median rise of the peak per iteration, or 0. An iteration may need more each time
    and keep nothing, as in decoding without a cache."""
    peaks = scatter_max(np.searchsorted(ends, time), level, len(ends))[1:]
    rises = np.diff(peaks[-MIN_TREND_LENGTH:])
    return int(np.median(rises)) if len(peaks) >= MIN_TREND_LENGTH and rises.min() > 0 else 0
