"""Is the peak outside the steps, as in loading, moving or saving?"""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.counters import counted_growth, counted_peak
from memprof.analyses.devices import is_host, rows_on
from memprof.analyses.findings import outside_fixes, phrases
from memprof.analyses.findings.context import Finding, FindingContext
from memprof.analyses.findings.filling import filling_line
from memprof.analyses.findings.holders import HolderPath, holder_at, main_holder
from memprof.analyses.findings.kind import FindingKind
from memprof.analyses.scans import is_in_scan, is_scan
from memprof.analyses.timeline import totals
from memprof.graph.phases import BACKWARD, FORWARD, OTHER
from memprof.inference import alive_at
from memprof.trace import NEVER, NONE, Evidence, Ints, Mask, pick
from memprof.trace.columns import group_ids, scatter_add, scatter_max
from memprof.trace.names import ANY_ITEM
from memprof.trace.nesting import covered, union
from memprof.units import format_size

_MIN_EXCESS = 8 << 20  # any start-up may need a few MiB more than a tiny model's steps
_MAIN_SHARE = 0.45


def find(context: FindingContext, unexplained: Mask) -> Iterator[Finding]:
    only_stages_data = is_host(context.table, context.peak.device) and len(context.trace.steps)
    if not context.table.is_whole or only_stages_data:
        return
    start, end = _passes(context)
    needed, needed_at = _peak_of_steps(context, start, end)
    found = _from_recording(context, unexplained, needed, needed_at, start)
    if found and _is_explained_already(context, found, unexplained):
        found = None
    if found := _from_counters(context, needed) or found:
        yield found


def _is_explained_already(context: FindingContext, found: Finding, unexplained: Mask) -> bool:
    """Whether other findings name most of the peak, or a leak's tensors look like most of these."""
    rows = context.rows
    is_named = ~unexplained & (rows.bytes > 0)
    if 2 * context.size(np.flatnonzero(is_named & context.at_peak)) > context.peak.bytes:
        return True
    is_leaked = is_named & context.run.lifetimes.is_never_freed
    is_alike = np.isin(rows.bytes, rows.bytes[is_leaked]) & (rows.hold < 0) & (rows.frame < 0)
    return 2 * context.size(found.rows[is_alike[found.rows]]) > context.size(found.rows)


def _passes(context: FindingContext) -> tuple[Ints, Ints]:
    """Returns the times of the model calls, backward passes and updates. A forward phase counts as
    a whole only if backward follows: otherwise it lasts to the end of its window."""
    spans, calls = context.run.phases.spans, context.passes
    trains = context.run.phases.following(np.arange(len(spans))) == BACKWARD
    is_whole = trains | (not len(calls))
    spans = spans.take((spans.name != OTHER) & ((spans.name != FORWARD) | is_whole))
    return union(np.append(spans.start, calls.start), np.append(spans.end, calls.end))


def _peak_of_steps(context: FindingContext, start: Ints, end: Ints) -> tuple[int, int]:
    """Returns the most that the steps need, and a time at which they do. What most iterations do
    between their passes is part of the steps."""
    trace, ends = context.trace, context.iteration_ends
    time, level = totals(rows_on(context.table, context.peak.device), context.table.start)
    at_start = pick(level, np.searchsorted(time, start, "right") - 1, 0)
    level = np.where(is_scan(trace)[trace.gaps.window_at(time)], 0, level)
    # The first iteration includes the start-up, and what follows the last update is no iteration.
    peaks = scatter_max(ends.searchsorted(time), level, len(ends) + 1, 0)
    peaks = np.sort(peaks[1 : len(peaks) - context.trains])
    usual = peaks[(len(peaks) - context.trains) // 2] if len(peaks) and len(start) else 0
    is_usual = covered(start, end, time) | ((level <= usual) & (time >= start.min(initial=NEVER)))
    time, level = np.append(time[is_usual], start), np.append(level[is_usual], at_start)
    return (int(level.max()), int(time[level.argmax()])) if len(level) else (0, NEVER - 1)


def _from_recording(
    context: FindingContext, unexplained: Mask, needed: int, needed_at: int, passes: Ints
) -> Finding | None:
    peak = context.peak
    is_extra = context.at_peak & unexplained & (context.rows.bytes > 0)
    if len(passes) or not is_in_scan(context.trace, peak.time_ns):
        is_extra &= ~alive_at(context.rows, needed_at)
    rows = np.flatnonzero(is_extra)
    excess = min(peak.bytes - needed, context.size(rows))
    if excess < _MIN_EXCESS or not context.is_large(excess):
        return None
    # A later window may show a better holder for a tensor, but not the one at the peak.
    hold = _holds_at_peak(context)
    main, holder = _largest_group(context, rows, hold)
    frame = _frame_at_peak(context)
    if not len(passes) and not _stands_out(context, main, frame):
        return None
    if 2 * peak.bytes < 3 * needed and _is_in_a_training_step(context, frame, passes):
        return None
    place = phrases.line(context, frame)
    message = (
        f"The peak comes {_when(context, passes)}{f'at {place}' if place else 'at an unknown line'}"
        f"{f', and the steps need only {format_size(needed)}' if len(passes) else ''}. "
        f"{_describe(context, main, holder)}"
    )
    if len(rest := np.setdiff1d(rows, main)):
        second, its_holder = _largest_group(context, rest, hold)
        is_named = its_holder is None or its_holder.is_users
        if is_named and context.is_large(context.size(second)):
            message += f" {_describe(context, second, its_holder)}"
    caller = pick(context.run.places.frame_caller, np.array([frame]))[0]
    source = context.strings.text(caller) or phrases.source_at(context, frame)
    fix = outside_fixes.remedy(context, main, holder, frame, needed_at)
    size = excess if len(passes) else context.size(main)
    source = source or filling_line(context, holder)
    return Finding(rows, size, source, holder and holder.name, message, fix)


def _is_in_a_training_step(context: FindingContext, frame: int, passes: Ints) -> bool:
    """Whether the peak is on a line of the recorded training passes, as with a longer batch."""
    if frame == NONE or not len(passes) or context.peak.time_ns < passes[0]:
        return False
    run, caller = context.run, context.run.places.frame_caller
    trains = run.autograd.has_backward | (run.autograd.node >= 0)
    return bool(
        caller[frame] >= 0 and caller[frame] in pick(caller, context.trace.ops.frame[trains])
    )


def _stands_out(context: FindingContext, rows: Ints, frame: int) -> bool:
    """Without steps to compare with, one holder must have about half of the peak, or a computed
    tensor must be large by itself. A sum, the last file and the next one are all needed."""
    size, is_loading = context.size(rows), outside_fixes.is_loading(context, frame)
    has_large = context.is_large(context.rows.bytes[rows].max()) and not is_loading
    return size >= 2 * _MIN_EXCESS and (has_large or size >= _MAIN_SHARE * context.peak.bytes)


def _holds_at_peak(context: FindingContext) -> Ints:
    holds, gaps = context.trace.holds, context.trace.gaps
    if not is_in_scan(context.trace, context.peak.time_ns):
        return context.rows.hold
    window = gaps.window_at(np.array([context.peak.time_ns]))
    own = np.flatnonzero(gaps.window_at(holds.time) == window)
    # A tensor in a loop's variable and in a container is kept by the container.
    name, first = group_ids(holds.name[own])
    size = scatter_add(name, context.rows.bytes[holds.allocation[own]], len(first))
    own = own[np.lexsort((-own, size[name]))]
    return pick(own, scatter_max(holds.allocation[own], np.arange(len(own)), len(context.rows)))


def _largest_group(
    context: FindingContext, rows: Ints, hold: Ints
) -> tuple[Ints, HolderPath | None]:
    """Returns the rows that one variable holds the most of, or that none holds."""
    holds = context.trace.holds
    group, first = group_ids(pick(holds.variable, hold[rows]), pick(holds.function, hold[rows]))
    rows = rows[group == scatter_add(group, context.rows.bytes[rows], len(first)).argmax()]
    if hold[rows[0]] == NONE:
        return rows, None
    holder = main_holder(context, rows, hold) or holder_at(context, int(hold[rows[0]]))
    own = hold[rows]
    is_main = context.strings.where(holds.name[own], holder.name.__eq__)
    if ANY_ITEM in holder.name or 2 * context.size(rows[is_main]) > context.size(rows):
        return rows, holder
    return rows, holder._replace(name=holder.variable + holder.place, expression=holder.variable)


def _frame_at_peak(context: FindingContext) -> int:
    """Returns the stack of the allocation that reached the peak, or of a request that failed."""
    rows, trace = context.rows, context.trace
    windows = trace.gaps.window_at(np.append(trace.ooms.time, context.peak.time_ns))
    failed = trace.ooms.frame[windows[:-1] == windows[-1]]
    latest = rows.frame[context.at_peak & (rows.start == context.peak.time_ns)]
    return int(latest.max(initial=NONE) if (latest >= 0).any() else failed.max(initial=NONE))


def _when(context: FindingContext, passes: Ints) -> str:
    trace, time = context.trace, context.peak.time_ns
    if not len(passes):
        return ""
    step = pick(trace.steps.number, trace.steps.start.searchsorted([time], "right") - 1)[0]
    if time < passes[0] and step <= 0:
        return "before the first step, "
    if not len(trace.steps):
        return "after the last step, " if time > passes[-1] else "between two steps, "
    finished = trace.readings.step[trace.readings.allocated >= 0].max(initial=NONE)
    if time > passes[-1] and step >= finished:
        return "after the last step, "
    return f"in the script's step {step}, outside its usual work, "


def _describe(context: FindingContext, rows: Ints, holder: HolderPath | None) -> str:
    size, shown = format_size(context.size(rows)), context.representative(rows)
    if holder is None and context.rows.shape[shown] == NONE:
        return f"{size} has no known holder, as that line's temporaries have none."
    tensors = phrases.describe_group(context, rows, shown)
    if holder is None:
        return f"{size} is {tensors}."
    if not holder.is_users and holder.function:
        return f"That call then holds {size}, in {holder.subject}: {tensors}."
    filled = filling_line(context, holder)
    subject = f"{holder.subject}, which is filled at {filled}," if filled else holder.subject
    return f"{subject} then holds {size}: {tensors}."


def _from_counters(context: FindingContext, needed: int) -> Finding | None:
    """A real accelerator tells only the size of a peak that no profiler saw, and its step."""
    table, device = context.table, context.peak.device
    counted = counted_peak(table, device)
    if not counted or device == "cpu" or table.is_simulated:
        return None
    growth = counted_growth(table, device)
    excess = counted.bytes - max(context.peak.bytes, needed + (growth.bytes if growth else 0))
    if excess < _MIN_EXCESS or not context.is_large(excess * context.peak.bytes // counted.bytes):
        return None
    when = f"in the script's step {counted.step}"
    remedy = f"Record it with `--skip {counted.step}` to get its line and its holders."
    if counted.step == NONE or counted.is_at_end:
        when = "after the last step" if counted.is_at_end else "before the first step"
        remedy = "`memprof simulate`, or `memprof.record()` around that part, gives its line."
    message = (
        f"By the allocator's counters, the peak of {format_size(counted.bytes)} comes {when}, "
        f"and the recorded steps need only {format_size(needed)}."
    )
    fix = f"{outside_fixes.GENERAL} {remedy}"
    return Finding(np.zeros(0, np.int64), excess, None, None, message, fix)


KIND = FindingKind(
    "outside_steps",
    find,
    needs=(Evidence.LIVE_PROCESS,),
    unpredicted=("the fix of the finding `outside_steps`", "what is alive only outside the steps"),
)
