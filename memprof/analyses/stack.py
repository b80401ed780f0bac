"""Timelines that are small enough to draw."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from memprof.analyses import fragmentation
from memprof.analyses.capacity import Capacity, chart_capacity
from memprof.analyses.chart_groups import Run, chart_groups, default_column
from memprof.analyses.counters import counted_bytes
from memprof.analyses.devices import choose, failures_on, rows_on
from memprof.analyses.evidence import require_times
from memprof.analyses.gap_compression import by_events, with_compressed_gaps
from memprof.analyses.groups import Grouping
from memprof.analyses.peak import has_step_numbers
from memprof.analyses.scans import has_clock, is_one_scan
from memprof.analyses.timeline import CHART_BINS, levels, thin, totals
from memprof.inference import AllocationTable
from memprof.trace import Gaps, Ints, Spans


@dataclass(frozen=True, eq=False)
class Stack:
    """The data of one chart. Its peak is exact, and its times count from the chart's left edge."""

    device: str
    by: tuple[str, ...]
    time: Ints
    labels: list[str]
    levels: Ints  # a row for each label, and a column for each time
    peak: int  # an index into `time`
    run_peak: int  # by the allocator's counters, or 0
    end: int
    phases: list[tuple[str, int, int]]
    steps: Spans
    gaps: Gaps
    failures: Ints  # the times of out-of-memory events
    reserved: tuple[Ints, Ints] | None  # times, and the reserved bytes from each time on
    capacity: Capacity | None
    partial: list[str]  # the labels whose sizes are lower bounds
    counts_events: bool  # whether the times count allocations and frees, and not nanoseconds
    is_predicted: bool
    is_simulated: bool
    has_clock: bool
    is_one_scan: bool
    shows_capacity: bool = False  # whether the y axis reaches it

    @property
    def peak_bytes(self) -> int:
        return int(self.levels[:, self.peak].sum())

    @property
    def has_failed(self) -> bool:
        return bool(len(self.failures))

    @property
    def highest(self) -> int:
        """The largest size of the run that the chart draws, and at least 1."""
        return max(self.peak_bytes, int(self.reserved[1].max()) if self.reserved else 0, 1)

    @property
    def top(self) -> int:
        """The size that the y axis must reach."""
        return max(
            self.highest, self.capacity.bytes if self.capacity and self.shows_capacity else 0
        )


def stacks(
    tables: Sequence[AllocationTable],
    device: object = None,
    by: str | Sequence[str] | None = None,
    depth: int | None = None,
    fold: bool | None = None,
    reserved: bool = False,
    counts_events: bool = False,
) -> list[Stack]:
    """Returns a stack for each table. All have the same labels, in the same order."""
    columns = Grouping.of("category" if by is None else by, depth).columns
    runs = [_on_chart_clock(table, device, counts_events) for table in tables]
    if by is None:
        runs = [run.with_holders_as_sources() for run in runs]
        columns = (default_column(runs),)
    labels, groups = chart_groups(runs, columns, depth, fold)
    found = [
        _stack(table, run, columns, labels, group, reserved, counts_events)
        for table, run, group in zip(tables, runs, groups, strict=True)
    ]
    # The charts share their y axis, so a line that is in view for one is in view for all.
    highest = max(each.highest for each in found)
    lines = (each.capacity for each in found if each.capacity)
    top = max((each.bytes for each in lines if each.is_in_view(highest)), default=0)
    return [
        replace(each, shows_capacity=each.capacity is not None and each.capacity.bytes <= top)
        for each in found
    ]


def _on_chart_clock(table: AllocationTable, device: object, counts_events: bool) -> Run:
    require_times(table)
    name = choose(table, device)
    if counts_events:
        return Run.of(by_events(table, totals(rows_on(table, name), table.start)[0]), name)
    return Run.of(with_compressed_gaps(table), name)


def _stack(
    original: AllocationTable,
    run: Run,
    by: tuple[str, ...],
    labels: list[str],
    group: Ints,
    has_reserved: bool,
    counts_events: bool,
) -> Stack:
    table, origin = run.table, run.table.start
    time, level = totals(run.rows, origin)
    kept = thin(time, level, CHART_BINS)
    reserved = None
    if has_reserved:
        known, total = fragmentation.reserved(table, run.device)
        shown = thin(known, total, CHART_BINS)
        reserved = known[shown] - origin, total[shown]
    phases, steps, gaps = (
        table.phases,
        table.steps if has_step_numbers(table) else Spans.of(),
        table.gaps,
    )
    spans = (phases.start - origin).tolist(), (phases.end - origin).tolist()
    return Stack(
        device=run.device,
        by=by,
        time=time[kept] - origin,
        labels=labels,
        levels=levels(run.rows, group, len(labels), time[kept]),
        peak=int(level[kept].argmax()),
        run_peak=counted_bytes(original, run.device),
        end=max(table.end, int(time[-1]) + 1) - origin,
        phases=list(zip(table.strings.decode(phases.name), *spans, strict=True)),
        steps=steps.replace(start=steps.start - origin, end=steps.end - origin),
        gaps=gaps.replace(start=gaps.start - origin, end=gaps.end - origin),
        failures=failures_on(table, run.device).time - origin,
        reserved=reserved,
        capacity=chart_capacity(original, run.device, int(level.max())),
        partial=table.partial_on(run.device) if by == ("category",) else [],
        counts_events=counts_events,
        is_predicted=table.prediction is not None,
        is_simulated=table.is_simulated,
        has_clock=has_clock(original),
        is_one_scan=is_one_scan(original),
    )
