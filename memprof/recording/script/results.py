"""Keeps the windows that have been read, and delivers them as one trace."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from memprof.readers.live import machine
from memprof.readers.live.model_names import ModelNames
from memprof.recording.script import merging
from memprof.recording.script.counters import Counters
from memprof.recording.script.run_warnings import RunWarnings
from memprof.recording.script.schedule import Schedule
from memprof.recording.script.step_counter import StepCounter
from memprof.recording.script.unrecorded import UnrecordedWork
from memprof.recording.script.window import RecordedWindow
from memprof.trace import Strings, Trace


@dataclass
class Results:
    """A trace is delivered whenever there is more to show, in case the job is killed later."""

    deliver: Callable[[Trace], None]
    is_delivered_only_at_end: bool
    step_counter: StepCounter
    schedule: Schedule
    counters: Counters
    unrecorded: UnrecordedWork
    names: ModelNames
    run_warnings: RunWarnings
    windows: list[RecordedWindow] = field(default_factory=list)
    _delivered_peak: int = 0

    def add(self, window: RecordedWindow) -> None:
        """Adds a window, or replaces what was read of it before."""
        by_number = {each.number: each for each in (*self.windows, window)}
        self.windows = merging.without_redundant(
            list(by_number.values()), self.step_counter, self.schedule.steady_left > 0
        )

    def highest_peak(self) -> int | None:
        """Returns the highest peak of the windows and the scans, or None if there are none."""
        scans = self.unrecorded.windows(self.windows, bool(machine.allocator_totals()))
        return merging.highest_peak(known) if (known := self.windows + scans) else None

    @property
    def has_undelivered_peak(self) -> bool:
        return self.counters.total_peak > self._delivered_peak

    def deliver_trace(self) -> None:
        run_warnings, has_accelerator = self.run_warnings, self.counters.has_accelerator
        if self.is_delivered_only_at_end and not run_warnings.is_finished:
            return
        # The warm-up makes up for steps that a short script never ran.
        is_short = run_warnings.is_finished and self.schedule.steady_left > 0
        windows = merging.without_redundant(self.windows, self.step_counter, is_short)
        scans = self.unrecorded.windows(windows, has_accelerator)
        if not (windows := sorted([*windows, *scans], key=lambda each: each.number)):
            return
        run_warnings.has_peak_scan = bool(scans)
        run_warnings.has_ignored_kinds = self.schedule.has_ignored_kinds
        run_warnings.cpu_problem = self.counters.cpu_problem
        trace = self.names.finish(
            merging.merge_windows(windows, self.step_counter, self.schedule.last_missed, is_short)
        )
        strings, self._delivered_peak = Strings(trace.strings.texts), self.counters.total_peak
        self.deliver(
            replace(
                trace,
                readings=self.counters.table(strings),
                strings=strings,
                notes=(*run_warnings.notes(has_accelerator), *trace.notes),
                caveat=run_warnings.caveat(has_accelerator) or trace.caveat,
            )
        )
