"""Narrows a run to some of its steps or scopes, or to a time range."""

from dataclasses import replace
from difflib import get_close_matches
from numbers import Real

import numpy as np
import pandas as pd

from memprof.analyses.evidence import require_times
from memprof.analyses.peak import find_peak
from memprof.errors import InputError
from memprof.inference import AllocationTable
from memprof.trace import BEFORE, NEVER, Ints, Spans, pick
from memprof.trace.columns import scatter_max
from memprof.trace.nesting import union
from memprof.units import format_duration, format_size


def window(
    table: AllocationTable,
    steps: list[int] | None,
    scope: str | None,
    time: list[int] | None = None,
) -> AllocationTable:
    """Returns the table restricted to the window. If the window has several intervals, an event
    between two of them is moved to the start of the next."""
    require_times(table)
    start, end = _intervals(table, steps, scope)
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
    part = " of ".join(filter(None, [_describe(table, steps, scope, time), table.part])) or None
    notes = [_whole_run_note(table)] if part and not table.part else []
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
        gaps=table.gaps.take((table.gaps.start > start[0]) & (table.gaps.end < end[-1])),
        totals=totals,
        ooms=table.ooms.take(snapped(table.ooms.time) == table.ooms.time),
    )


def _describe(
    table: AllocationTable, steps: list[int] | None, scope: str | None, time: list[int] | None
) -> str:
    parts = [f"step{'s' * (len(steps) > 1)} {', '.join(map(str, steps))}"] if steps else []
    parts += [f"the scope {scope}"] if scope else []
    if time:
        origin = table.trace.start
        first, last = max(time[0], table.start), min(time[1], table.end)
        parts.append(f"{format_duration(first - origin)} to {format_duration(last - origin)}")
    return ", ".join(parts)


def _whole_run_note(table: AllocationTable) -> str:
    peak = find_peak(table)
    failed = ", and ran out of memory" * bool(len(table.ooms))
    size = f"{format_size(peak.bytes)} on {peak.device}"
    whole = "prediction" if table.prediction else "recording"
    return f"This is only a part. The whole {whole} has a peak of {size}{failed}."


def time_span(time: object) -> list[int]:
    """Validates a `(start, end)` pair, in which None leaves that side open, and returns it as
    integers."""
    pair = list(time) if isinstance(time, list | tuple | np.ndarray | pd.Index) else []
    ends = [
        edge if each is None else each for each, edge in zip(pair, (BEFORE, NEVER), strict=False)
    ]
    is_pair = len(pair) == 2 and all(isinstance(each, Real) and each == each for each in ends)
    if not is_pair or ends[0] >= ends[1]:
        raise InputError(
            "time is a start and a later end in nanoseconds, as in timeline()'s index, "
            f"not {time!r:.80}."
        )
    return [int(min(max(each, BEFORE), NEVER)) for each in ends]


def _within(
    table: AllocationTable, start: Ints, end: Ints, first: int, stop: int
) -> tuple[Ints, Ints]:
    start, end = start.clip(first), end.clip(max=stop)
    if not (start < end).any():
        raise InputError(
            "That time range is outside the profile, or the chosen steps. The profile lasts "
            f"{format_duration(table.end - table.start)}, from {table.start} to {table.end} ns."
        )
    return start[start < end], end[start < end]


def _intervals(
    table: AllocationTable, steps: list[int] | None, scope: str | None
) -> tuple[Ints, Ints]:
    known = table.steps.name.tolist()
    if steps is not None and (not steps or not set(steps) <= set(known)):
        listed = f"{known[0]} to {known[-1]}" if len(known) > 1 else str(known[0])
        raise InputError(f"There is no step {steps}. This profile's steps are: {listed}.")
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
    first, last = union(spans.start, spans.end + 1)
    part = np.searchsorted(end, first, "right")
    part = np.where(part < len(end), part, -1)
    first, last = np.maximum(first, pick(start, part, NEVER)), np.minimum(last, pick(end, part))
    if not (first < last).any():
        raise InputError(f"The scope {scope!r} does not occur in step {steps}. Choose another.")
    return first[first < last], last[first < last]
