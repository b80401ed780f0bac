"""Opens and closes windows as the schedule asks."""

import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType

from memprof.readers.live import machine
from memprof.readers.live.model_names import ModelNames
from memprof.recording.guard import DeferredSignals
from memprof.recording.holders.scanner import SearchTrigger
from memprof.recording.live_scan import plain_tensor_bytes
from memprof.recording.script import exits, merging, muting, probes, profiler
from memprof.recording.script.activity import Activity, ActivityKind, WorkType
from memprof.recording.script.counters import Counters
from memprof.recording.script.failures import OomError, find_oom
from memprof.recording.script.peak_growth import PeakGrowth
from memprof.recording.script.results import Results
from memprof.recording.script.run_warnings import RunWarnings
from memprof.recording.script.schedule import (
    WINDOW_COST_IN_OPERATORS,
    Reason,
    Schedule,
    ScheduleOptions,
)
from memprof.recording.script.step_counter import StepCounter, UpdateOutcome
from memprof.recording.script.storage_ids import StorageIds
from memprof.recording.script.tracer_budget import TracerBudget, is_debugged
from memprof.recording.script.unrecorded import UnrecordedWork
from memprof.recording.script.window import Entry, RecordedWindow, Window
from memprof.recording.watching import Watch, WatchListener
from memprof.trace import NONE, Trace
from memprof.trace.gc_pause import gc_paused

_MAX_CAUGHT_OOMS = 4
_MAX_PEAK_SAMPLES = 3  # per iteration
_SAME_PEAK = 1.1  # the scan at a peak, which has source lines, may come a little before it
_TRIGGERS = {
    WorkType.CALL: SearchTrigger.CALL,
    WorkType.BACKWARD: SearchTrigger.BACKWARD,
    WorkType.UPDATE: SearchTrigger.STEP,
}


class WindowController:
    def __init__(
        self,
        request: ScheduleOptions,
        deliver: Callable[[Trace], None],
        on_tracer_budget_spent: Callable[[bool], None],
    ) -> None:
        self.run_warnings, self.signals = RunWarnings(), DeferredSignals()
        self._has_other_profiler = False  # the script's torch profiler is prepared or running
        self._is_preempted = False  # another thread started a torch profiler in this window
        self.step_counter = StepCounter()
        self._schedule = Schedule(request, self.step_counter)
        self._counters, self._storage_ids = Counters(), StorageIds()
        self._tracer_budget = TracerBudget(self._is_tracer_replaced, on_tracer_budget_spent)
        self._window: Window | None = None
        self._names = ModelNames()
        self.unrecorded = UnrecordedWork(self._storage_ids, self._names, self._scan_entry)
        self._results = Results(
            deliver, request.simulated_operators is not None, self.step_counter, self._schedule,
            self._counters, self.unrecorded, self._names, self.run_warnings,
        )  # fmt: skip
        self._peak_growth = PeakGrowth(self._counters, request.simulated_operators)
        self._last_optimizer: Callable[[], object] | None = None  # which ended the last step
        self._last_oom: tuple[int, str] | None = None  # recorded, and perhaps still propagating
        self._active_thread: int | None = None  # the thread of the latest activity
        self.has_begun = self._has_trained = self._is_iteration_recorded = False
        self._peak_samples = self._oom_count = 0
        self._steps_asked = request.skip + request.steps

    def count_cpu_memory(self, listener: WatchListener) -> Watch | None:
        self._counters.start_on_cpu()
        return self._counters.watch_cpu(listener)

    def is_open_on_this_thread(self) -> bool:
        return self._window is not None and self._window.thread == threading.get_ident()

    def is_available_to_this_thread(self) -> bool:
        return self._window is None or self.is_open_on_this_thread()

    def note_profiler(self, is_running: bool) -> None:
        self._has_other_profiler = is_running
        if is_running and self._window:
            self._is_preempted, self.run_warnings.other_profiler = True, "torch profiler"

    def stop_counting_lines(self) -> None:
        self._tracer_budget.stop()

    def begin(self, activity: Activity) -> None:
        self._last_oom, self._active_thread = None, threading.get_ident()
        self._has_trained |= activity.kind.work is not WorkType.CALL
        if not self.has_begun:
            self.has_begun = True
            self._counters.read(NONE)
            self.unrecorded.end_start_up()
        if self._is_tracer_replaced():  # no safe point has come since
            self._close()
        if iteration := self.step_counter.begin_activity(activity.kind):
            self._end_iteration(iteration)
        self.unrecorded.note_pass(is_running=True)
        if self._schedule.should_record(activity, self._peak_growth.has_grown()):
            self._open()
        else:
            self._close()

    def search_for_holders(
        self, work: WorkType, subject: object, frame: FrameType, arguments: list[object]
    ) -> None:
        if self._window and self._window.profiler and not self._is_preempted:
            self._window.capture.scanner.note_work(_TRIGGERS[work], subject, frame)
            passed = () if work is WorkType.UPDATE else arguments
            self._window.capture.scanner.search(_TRIGGERS[work], frame, passed)

    def search_caller_locals(self, frame: FrameType) -> None:
        window = self._window if self.is_open_on_this_thread() else None
        if window and window.profiler and not self._is_preempted:
            window.capture.scanner.search(SearchTrigger.INNER_CALL, frame)

    def end(self, activity: Activity, error: BaseException | None) -> None:
        self.unrecorded.note_pass(is_running=False)
        if self._peak_samples < _MAX_PEAK_SAMPLES and activity.kind.work is not WorkType.UPDATE:
            self._peak_samples += 1
            self._counters.sample_peaks()
        self._add_entry(activity)
        if error is not None:
            self.note_exception(error, is_fatal=False)
        elif activity.kind.work is WorkType.UPDATE:
            self._end_update(activity)
        if self._is_tracer_replaced():
            self._close()
        if self._window:
            self._tracer_budget.start()

    def interrupt(self, activity: Activity | None) -> None:
        """Closes the window early, perhaps inside `activity`. The next activity opens another."""
        if activity:
            self._add_entry(activity)
        self._close()
        self._schedule.charge(WINDOW_COST_IN_OPERATORS)

    def note_ending(self, error: BaseException) -> None:
        """Notes an exception that ends the script, or the calling thread."""
        steps, asked = self.step_counter, self._steps_asked
        progress = exits.Progress(steps.step >= asked, steps.updates >= asked, self._has_trained)
        training_threads = self._active_thread, threading.main_thread().ident
        self.run_warnings.note_ending(error, progress, threading.get_ident() in training_threads)

    def note_exception(self, error: BaseException, is_fatal: bool) -> None:
        failure, window = find_oom(error), self._window if self.is_open_on_this_thread() else None
        if is_fatal and not isinstance(error, SystemExit):
            self.run_warnings.error_step = None if window or failure else self.step_counter.step
        if failure is None or failure.identity == self._last_oom:
            return
        self._oom_count += 1
        if self._oom_count > _MAX_CAUGHT_OOMS and not is_fatal:
            return
        self._last_oom = failure.identity
        if window:
            seen = window.oom_count
            window.entries.append(self._entry(window.mark(), None, Reason.FAILURE))
            self._close()
            if window.oom_count > seen:
                return
        with self._script_paused():
            self.run_warnings.has_rounded_request = failure.is_rounded
            self.run_warnings.saw_work = True
            self._results.add(self._scanned(Reason.FAILURE, failure))
            self._results.deliver_trace()

    def finish(self) -> None:
        self.unrecorded.stop()
        self.run_warnings.is_finished = True
        self.run_warnings.trained = self.step_counter.updates > 0
        if self.step_counter.updates <= self._schedule.skip:
            self.run_warnings.ended_after = self.step_counter.updates
        if self.is_open_on_this_thread():
            self._close(delivers=False)
        self._counters.read(self.step_counter.step, is_last=True)
        self._results.deliver_trace()

    def scan_at_exit(self) -> None:
        """Records the tensors that are alive when the script's main code ends, if they exceed every
        window's peak. That reveals a leak which is too rare to show in the windows."""
        peak, margin = self._results.highest_peak(), 1 if self._results.windows else _SAME_PEAK
        if self._window or (peak is not None and plain_tensor_bytes() <= peak * margin):
            return
        with self._script_paused():
            found = self._scanned(Reason.END)
            is_higher = merging.highest_peak([found]) > (peak or 0)
            if is_higher or (peak is None and machine.allocator_totals()):
                self._results.windows.append(found)

    def _scanned(self, reason: Reason, failure: OomError | None = None) -> RecordedWindow:
        """Returns a window that shows only what is alive now, and `failure`."""
        window = Window(self._storage_ids, self._names)
        mark = window.close_unstarted(failure)
        window.entries.append(self._scan_entry(reason)._replace(time=mark))
        return window.recorded()

    def discard_window(self) -> None:
        """Stops this thread's profiler and hooks, without reading the events."""
        if not (self._window and self.is_open_on_this_thread()):
            return
        self._tracer_budget.stop()
        muting.stop()
        probes.thread.is_recorded = False
        if self._is_preempted and self._has_other_profiler:  # Kineto's only trace is the script's
            if self._window.profiler and not self._window.profiler.is_tracer_replaced():
                sys.setprofile(None)
            return
        window, self._window = self._window, None
        is_preempted, self._is_preempted = self._is_preempted, False
        window.discard(is_preempted)
        self.unrecorded.resume(self._results.windows)

    def abandon_after_fork(self) -> None:
        """Removes the hooks in a forked child, where stopping the profiler could deadlock."""
        if self._window and self._window.profiler and self.is_open_on_this_thread():
            self._tracer_budget.stop()
            muting.stop()
            sys.setprofile(None)
            self._window.profiler.restore()
            self._window.capture.abandon()
        self._window = None

    def _end_iteration(self, iteration: set[ActivityKind]) -> None:
        self._peak_samples = 0
        if not self.step_counter.updates:
            self._read_counters(self.step_counter.iterations - 1)
            self._follow_level(self.step_counter.iterations - 1)
        was_recorded, self._is_iteration_recorded = self._is_iteration_recorded, False
        if not was_recorded:
            return
        self._peak_growth.note_recorded_iteration()
        if self._schedule.should_flush() and self._window:
            self._flush(self._window)
        if self._schedule.cuts_loop(iteration):
            self.run_warnings.was_loop_cut = True
            self._close()

    def _end_update(self, activity: Activity) -> None:
        step_counter, schedule = self.step_counter, self._schedule
        window = self._window if self._window and self._window.entries else None
        if not step_counter.updates:
            self._counters.restart_steps()
        if self._last_optimizer and self._last_optimizer() is None:
            step_counter.replace_optimizer()
        outcome = step_counter.count_update(activity.kind.subject)
        if outcome is UpdateOutcome.WITHIN_STEP:
            return
        self._last_optimizer = activity.optimizer
        self._peak_samples, self._is_iteration_recorded = 0, False
        self._read_counters(step_counter.updates - 1)
        if step_counter.updates == 1:
            self.unrecorded.restart_steps()
        self._follow_level(step_counter.updates - 1)
        self._peak_growth.note_step(was_recorded=bool(window) or schedule.reason is not None)
        if window and outcome is UpdateOutcome.EXTENDS_FIRST:
            window.entries[:] = [e._replace(updates=0, ends_step=False) for e in window.entries]
        if window:
            window.entries[-1] = window.entries[-1]._replace(ends_step=True)
            if schedule.reason is Reason.STEADY and outcome is UpdateOutcome.ENDS_STEP:
                schedule.steady_left -= not self._is_preempted
        ended = schedule.reason
        if window and schedule.next_reason() is ended:
            self._flush(window)
        else:
            self._close()
        schedule.begin_step()
        # Open now, so that the window includes the next step's batch and its zero_grad.
        if schedule.reason is not None:
            self._open()

    def _add_entry(self, activity: Activity) -> None:
        if self._window and self._schedule.reason is not None and not self._is_preempted:
            entry = self._entry(self._window.mark(), activity.kind, self._schedule.reason)
            self._window.entries.append(entry)
            self._schedule.recorded(activity)
            self._is_iteration_recorded = self.run_warnings.saw_work = True

    def _entry(self, mark: int, kind: ActivityKind | None, reason: Reason) -> Entry:
        return Entry(mark, self.step_counter.updates, self.step_counter.iterations, kind, reason)

    def _scan_entry(self, reason: Reason) -> Entry:
        entry = self._entry(NONE, None, reason)
        if not self.has_begun:
            return entry._replace(updates=NONE, iteration=NONE)
        if reason is Reason.END:
            return entry._replace(updates=max(entry.updates - 1, 0))
        if reason is Reason.GROWTH:  # it belongs to the step that has just ended
            return entry._replace(updates=max(entry.updates - 1, 0), iteration=entry.iteration - 1)
        return entry

    def _follow_level(self, step: int) -> None:
        if self.unrecorded.has_grown(step, self._counters.level, self._window is not None):
            with self._script_paused():
                self.unrecorded.scan_growth()

    def _open(self) -> None:
        if self._window:
            return
        if other := "torch profiler" if self._has_other_profiler else profiler.other_profiler():
            self.run_warnings.other_profiler = other
            return
        if is_debugged() and threading.current_thread() is not threading.main_thread():
            # Without the trace function, nothing would close the window when this thread ends.
            self.run_warnings.other_profiler = "debugger or coverage tool"
            return
        with self._script_paused():
            self.run_warnings.note_other_threads()
            self.unrecorded.pause()
            self._window = Window(self._storage_ids, self._names)
            self._counters.include(self._storage_ids.storages_on("cpu"))
            muting.start()
            probes.thread.is_recorded = True
            self._window.start()

    def _flush(self, window: Window) -> None:
        if self._is_preempted:
            self.discard_window()
            return
        with self._script_paused():
            self._schedule.charge(window.stop(is_final=False))
            self._results.add(window.recorded())
            self._results.deliver_trace()
            window.start()

    def _close(self, delivers: bool = True) -> None:
        if self._is_preempted:
            self.discard_window()
        elif window := self._window:
            with self._script_paused():
                self._tracer_budget.stop()
                muting.stop()
                probes.thread.is_recorded = False
                self._schedule.charge(window.stop(is_final=True))
                self._window = None
                self._counters.include(self._storage_ids.storages_on("cpu"))
                self.run_warnings.note_other_threads()
                if window.entries:
                    self._results.add(window.recorded())
                    if delivers:
                        self._results.deliver_trace()
                self.unrecorded.resume(self._results.windows)

    def _script_paused(self) -> AbstractContextManager[None]:
        """Defers signals, and pauses the collector, whose frees the stopped profiler would miss."""
        self.signals.defer()
        return gc_paused()

    def _is_tracer_replaced(self) -> bool:
        return bool(
            self._window and self._window.profiler and self._window.profiler.is_tracer_replaced()
        )

    def _read_counters(self, step: int) -> None:
        """Reads the counters, and delivers a new peak in case the job is killed later.

        Saving takes time, so a peak is delivered only at steps that are powers of two.
        """
        self._counters.read(step)
        is_due = not self._window and step.bit_count() == 1
        if is_due and self._results.has_undelivered_peak:
            with self._script_paused():
                self._results.deliver_trace()
