"""Memory over time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pandas as pd

from memprof.analyses.counters import counted_peak
from memprof.analyses.devices import choose, failures_on, rows_on
from memprof.analyses.evidence import require_times
from memprof.analyses.gap_compression import with_compressed_gaps
from memprof.analyses.groups import Grouping, stacking_order
from memprof.analyses.run_length import RunLengthArray, RunLengthDtype, RunLengthFrame
from memprof.inference import AllocationTable, Rows, alive_at
from memprof.trace import NEVER, Gaps, Ints, Spans
from memprof.trace.columns import run_starts, scatter_add
from memprof.trace.names import OTHERS

_MAX_PLAIN_GROUPS, _MAX_PLAIN_CELLS = 32, 1 << 19  # beyond both, columns are compressed


def totals(rows: Rows, start: int) -> tuple[Ints, Ints]:
    """Returns every time from `start` on at which the total changes, and the total from each time
    on."""
    ends = rows.end < NEVER
    time = np.concatenate([[start], rows.start.clip(start), rows.end[ends]])
    order = np.argsort(time, kind="stable")
    time = time[order]
    level = np.cumsum(np.concatenate([[0], rows.bytes, -rows.bytes[ends]])[order])
    last = np.append(run_starts(time)[1:], True)
    return time[last], level[last]


def levels(rows: Rows, group: Ints, count: int, time: Ints) -> Ints:
    """Returns the bytes of each of `count` groups (rows of the result) at each time (columns)."""
    width = len(time) + 1
    changes = np.zeros(count * width, np.int64)
    np.add.at(changes, group * width + np.searchsorted(time, rows.start), rows.bytes)
    np.subtract.at(changes, group * width + np.searchsorted(time, rows.end), rows.bytes)
    matrix = changes.reshape(count, width)
    return np.cumsum(matrix, axis=1, out=matrix)[:, :-1]


def timeline(table: AllocationTable, device: object, grouping: Grouping) -> pd.DataFrame:
    require_times(table)
    rows = rows_on(table, choose(table, device))
    time, _ = totals(rows, table.start)
    group, labels = grouping.split(rows, table.strings)
    index = pd.Index(time, name="time_ns")
    if len(labels) <= _MAX_PLAIN_GROUPS or len(labels) * len(time) <= _MAX_PLAIN_CELLS:
        return pd.DataFrame(levels(rows, group, len(labels), time).T, index, labels, copy=False)
    dataframe = RunLengthFrame(
        dict(enumerate(_run_length_columns(rows, group, len(labels), time))), index, copy=False
    )
    dataframe.columns = labels
    return dataframe


def _run_length_columns(
    rows: Rows, group: Ints, count: int, time: Ints
) -> Iterator[RunLengthArray]:
    order = np.argsort(group, kind="stable")
    edges = np.searchsorted(group[order], np.arange(count + 1))
    for first, stop in pairwise(edges.tolist()):
        own = order[first:stop]
        lifetimes = Rows.of(bytes=rows.bytes[own], start=rows.start[own], end=rows.end[own])
        changes, level = totals(lifetimes, int(time[0]))
        yield RunLengthArray(np.searchsorted(time, changes), level, len(time), RunLengthDtype())


def thin(time: Ints, level: Ints, bins: int) -> Ints:
    """Downsamples to the indices of the first, last, lowest and highest point of each bin, so that
    no spike is lost."""
    if len(time) <= 4 * bins:
        return np.arange(len(time))
    starts = run_starts((time - time[0]) // ((time[-1] - time[0]) // bins + 1))
    first, number = np.flatnonzero(starts), np.cumsum(starts) - 1
    kept = [first, np.append(first[1:], len(time)) - 1]
    for extreme in (np.maximum, np.minimum):
        hits = np.flatnonzero(level == extreme.reduceat(level, first)[number])
        kept.append(hits[run_starts(number[hits])])
    return np.unique(np.concatenate(kept))


@dataclass(frozen=True, eq=False)
class Stack:
    """A timeline that is small enough to draw. Its peak is exact."""

    device: str
    by: tuple[str, ...]
    time: Ints
    labels: list[str]
    levels: Ints
    peak: int  # an index into `time`
    run_peak: int  # by the allocator's counters, or 0
    end: int
    phases: list[tuple[str, int, int]]
    steps: Spans
    gaps: Gaps
    failures: Ints  # the times of out-of-memory events
    partial: list[str]  # the labels whose sizes are lower bounds
    is_predicted: bool
    is_simulated: bool

    def over(self, labels: list[str]) -> "Stack":
        """Returns the stack with `labels`, a superset of its own, so that two charts use the same
        colours."""
        ordered = sorted(labels, key=stacking_order) if self.by == ("category",) else labels
        matrix = np.zeros((len(ordered), len(self.time)), np.int64)
        matrix[[ordered.index(label) for label in self.labels]] = self.levels
        return replace(self, labels=ordered, levels=matrix)


def stack(
    table: AllocationTable,
    device: object,
    grouping: Grouping,
    max_groups: int = 10,
    bins: int = 1000,
) -> Stack:
    require_times(table)
    name = choose(table, device)
    counted, table = counted_peak(table, name), with_compressed_gaps(table)
    rows = rows_on(table, name)
    time, level = totals(rows, table.start)
    kept = thin(time, level, bins)
    peak = int(level[kept].argmax())
    group, index = grouping.split(rows, table.strings)
    labels = [", ".join(map(str, each)) if type(each) is tuple else str(each) for each in index]
    if grouping.columns != ("category",):
        group, labels = _largest_groups(
            rows, group, labels, int(time[kept[peak]]), table, max_groups
        )
    phases = table.phases
    spans = table.strings.decode(phases.name), phases.start.tolist(), phases.end.tolist()
    return Stack(
        device=name,
        by=grouping.columns,
        time=time[kept],
        labels=labels,
        levels=levels(rows, group, len(labels), time[kept]),
        peak=peak,
        run_peak=counted.bytes if counted else 0,
        end=max(table.end, int(time[-1]) + 1),
        phases=list(zip(*spans, strict=True)),
        steps=table.steps if table.has_steps else Spans.of(),
        gaps=table.gaps,
        failures=failures_on(table, name).time,
        partial=table.partial_on(name) if grouping.columns == ("category",) else [],
        is_predicted=table.prediction is not None,
        is_simulated=table.is_simulated,
    )


def _largest_groups(
    rows: Rows, group: Ints, labels: list[str], peak: int, table: AllocationTable, max_groups: int
) -> tuple[Ints, list[str]]:
    """Keeps the groups that matter most at the peak or on average, and merges the rest."""
    life = rows.end.clip(max=table.end) - rows.start.clip(table.start)
    mean = np.bincount(group, rows.bytes * (life / max(table.end - table.start, 1)), len(labels))
    at_peak = scatter_add(group, rows.bytes * alive_at(rows, peak), len(labels))
    order = np.argsort(-np.maximum(mean, at_peak), kind="stable")
    if len(labels) <= max_groups:
        return np.argsort(order)[group], [labels[at] for at in order]
    return np.argsort(order).clip(max=max_groups - 1)[group], [
        *(labels[at] for at in order[: max_groups - 1]),
        OTHERS,
    ]
