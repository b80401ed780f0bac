"""Narrows a run to some of its steps, phases or scopes, or to a time range."""

import re
from collections.abc import Iterable
from dataclasses import replace
from difflib import get_close_matches
from numbers import Integral, Real

import numpy as np
import pandas as pd

from memprof.analyses.devices import devices
from memprof.analyses.evidence import require_clock, require_times
from memprof.analyses.gap_compression import time_at
from memprof.analyses.peak import find_peak
from memprof.errors import EvidenceError, InputError
from memprof.inference import AllocationTable
from memprof.trace import BEFORE, NEVER, Gaps, Ints, Note, Phase, Spans
from memprof.trace.columns import scatter_max
from memprof.trace.edits import LEFT_OUT
from memprof.trace.nesting import union
from memprof.units import format_duration, format_size, parse_duration


def window(
    table: AllocationTable,
    steps: list[int] | None,
    scope: str | None,
    time: list[int] | None = None,
    phase: str | None = None,
) -> AllocationTable:
    """Returns the table restricted to the window. If the window has several intervals, an event
    between two of them is moved to the start of the next."""
    require_times(table)
    start, end = _intervals(table, steps, scope)
    if phase is not None:
        start, end = _in_phase(table, start, end, phase)
    if time is not None:
        start, end = _within(table, start, end, *time)
    following = np.append(start, NEVER)

    def snapped(time: Ints) -> Ints:
        found: Ints = np.maximum(time, following[np.searchsorted(end, time, "right")])
        return found

    rows = table.rows
    first, last = snapped(rows.start), snapped(rows.end)
    rows = rows.replace(
        start=np.where(rows.start < start[0], BEFORE, first),
        end=last,
        made=(rows.made > 0) & (first == rows.start),
    ).take(first < last)

    def clipped(spans: Spans) -> Spans:
        spans = spans.take(snapped(spans.start) < spans.end)
        return spans.replace(start=spans.start.clip(start[0]), end=spans.end.clip(max=end[-1]))

    totals = table.totals
    early = np.flatnonzero(totals.time < start[0])
    carried = scatter_max(totals.device[early], early, len(table.strings.texts))
    totals = (
        totals.take(carried[carried >= 0])
        .replace(time=start[0])
        .concat(totals.take(snapped(totals.time) == totals.time))
    )
    names = [phase and f"the {phase} phase", _describe(table, steps, scope, time), table.part]
    part = " of ".join(filter(None, names)) or None
    notes = [_whole_run_note(table, d) for d in devices(table)] if part and not table.part else []
    return replace(
        table,
        part=part,
        notes=(*notes, *table.notes),
        rows=rows,
        start=int(start[0]),
        end=int(end[-1]),
        phases=clipped(table.phases),
        steps=clipped(table.steps),
        step_ends=table.step_ends[snapped(table.step_ends) == table.step_ends],
        scopes=clipped(table.scopes),
        gaps=_gaps(table.gaps, start, end),
        totals=totals,
        ooms=table.ooms.take(snapped(table.ooms.time) == table.ooms.time),
    )


def _gaps(gaps: Gaps, start: Ints, end: Ints) -> Gaps:
    """Returns the parts of `gaps` that lie in the intervals, and the spans between those."""
    first, stop = _overlap(gaps.start, gaps.end, start, end)
    inside = gaps.take(np.searchsorted(gaps.start, first, "right") - 1)
    between = Gaps.of(start=end[:-1], end=start[1:], steps=np.full(len(end) - 1, LEFT_OUT))
    both = inside.replace(start=first, end=stop).concat(between.take(between.start < between.end))
    return both.take(np.argsort(both.start))


def _describe(
    table: AllocationTable, steps: list[int] | None, scope: str | None, time: list[int] | None
) -> str:
    parts = [f"step{'s' * (len(steps) > 1)} {', '.join(map(str, steps))}"] if steps else []
    parts += [f"the scope {scope}"] if scope else []
    if time:
        origin = table.trace.start
        first, last = max(time[0], table.start), min(time[1], table.end)
        span = f"{format_duration(first - origin)} to {format_duration(last - origin)}"
        parts.append(span if table.trace.has_clock else "a range of events")
    return ", ".join(parts)


def _whole_run_note(table: AllocationTable, device: str) -> Note:
    peak = find_peak(table, device)
    failed = ", and ran out of memory" * bool(len(table.ooms))
    size = f"{format_size(peak.bytes)} on {peak.device}"
    whole = "prediction" if table.prediction else "recording"
    text = f"This is only a part. The whole {whole} has a peak of {size}{failed}."
    return Note(text, device=device)


def step_numbers(table: AllocationTable, step: object) -> list[int]:
    """Returns the numbers of one or more steps. A negative one counts back from the last step."""
    given = list(step) if isinstance(step, Iterable) else [step]
    numbers = [int(each) for each in given if isinstance(each, Integral)]
    if len(numbers) < len(given):
        raise InputError(f"step is one or more step numbers, such as 1 or -1, not {step!r:.80}.")
    known = table.steps.name.tolist()
    return [known[each] if -len(known) <= each < 0 else each for each in numbers]


def time_span(table: AllocationTable, time: object) -> list[int]:
    """Returns the start and end, on the profiler's clock, of the `time` argument of `window`."""
    pair = list(time) if isinstance(time, list | tuple | np.ndarray | pd.Index) else []
    if isinstance(time, str):
        pair = [each.strip() or None for each in re.split("[:,]", time)]
    ends = [_chart_time(table, s, at > 0) if isinstance(s, str) else s for at, s in enumerate(pair)]
    if isinstance(time, str) and len(ends) == 1 and isinstance(ends[0], int):
        ends.append(ends[0] + 1)
    if len(ends) == 2:
        ends = [BEFORE if ends[0] is None else ends[0], NEVER if ends[1] is None else ends[1]]
    is_pair = len(ends) == 2 and all(isinstance(each, Real) and each == each for each in ends)
    if not is_pair or ends[0] >= ends[1]:
        raise InputError(
            "time is a start and a later end, either as a chart shows them, such as "
            f"('1.5s', '2s'), or in nanoseconds as in timeline()'s index; not {time!r:.80}."
        )
    return [int(min(max(each, BEFORE), NEVER)) for each in ends]


def _chart_time(table: AllocationTable, text: str, is_end: bool) -> int:
    require_clock(table)
    if (position := parse_duration(text)) is None:
        raise InputError(f"{text!r:.80} is not a time. Give a number and a unit, such as '1.5s'.")
    return time_at(table, position, is_end)


def _within(
    table: AllocationTable, start: Ints, end: Ints, first: int, stop: int
) -> tuple[Ints, Ints]:
    start, end = start.clip(first), end.clip(max=stop)
    if not (start < end).any():
        raise InputError(
            "That time range is outside the profile, or the chosen steps. The profile lasts "
            f"{format_duration(table.end - table.start)}, from {table.start} to {table.end} ns. "
            "Give a time from a chart with its unit, such as '1.5s'."
        )
    return start[start < end], end[start < end]


def _intervals(
    table: AllocationTable, steps: list[int] | None, scope: str | None
) -> tuple[Ints, Ints]:
    known = table.steps.name.tolist()
    if steps is not None and (not steps or not set(steps) <= set(known)):
        listed = f"{known[0]} to {known[-1]}" if len(known) > 1 else str(known[0])
        hints = [
            f" The script's step {number} is step {here} here."
            for here, number in enumerate(table.trace.steps.number.tolist())
            if number in steps and number not in known and number >= 0 and here in known
        ]
        raise InputError(
            f"There is no step {steps}. This profile's steps are: {listed}.{''.join(hints[:3])}"
        )
    chosen = table.steps.take(np.isin(table.steps.name, known if steps is None else steps))
    start, end = union(chosen.start, chosen.end)
    if scope is None:
        return start, end
    spans = table.scopes.take(table.scopes.name == table.strings.find(scope))
    if not len(spans):
        names = table.strings.decode(np.unique(table.scopes.name))
        near = ", ".join(get_close_matches(scope, names, 5, 0))
        remedy = f"The nearest are: {near}." if near else "Mark one with record_function."
        raise InputError(f"There is no scope named {scope!r}. {remedy}")
    start, end = _overlap(start, end, *union(spans.start, spans.end + 1))
    if not len(start):
        raise InputError(f"The scope {scope!r} does not occur in step {steps}. Choose another.")
    return start, end


def _in_phase(table: AllocationTable, start: Ints, end: Ints, phase: str) -> tuple[Ints, Ints]:
    if phase not in tuple(Phase):
        raise InputError(f"There is no phase {phase!r}. Use one of: {', '.join(Phase)}.")
    spans = table.phases
    if not len(spans):
        raise EvidenceError("This trace does not show phases. Record with memprof.record().")
    # A span's `end` is its last moment, unless the next span starts then.
    stop = np.minimum(spans.end + 1, np.append(spans.start[1:], NEVER))
    own = spans.name == table.strings.find(phase)
    start, end = _overlap(start, end, spans.start[own], stop[own])
    if not len(start):
        raise InputError(f"There is no {phase} phase in this part of the run. Choose another.")
    return start, end


def _overlap(start: Ints, end: Ints, other_start: Ints, other_end: Ints) -> tuple[Ints, Ints]:
    """Returns the intersection of two sorted lists of disjoint intervals."""
    first = np.union1d(start, other_start)
    stop = np.full(len(first), NEVER)
    for starts, ends in (start, end), (other_start, other_end):
        stop = np.minimum(stop, np.append(BEFORE, ends)[np.searchsorted(starts, first, "right")])
    return first[first < stop], stop[first < stop]
