"""Opening and closing windows as the plan asks, and delivering the run so far after each."""

import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from types import FrameType

from memprof.readers.live import machine
from memprof.recording.guard import Signals
from memprof.recording.holders.scanner import Occasion
from memprof.recording.live_scan import plain_bytes
from memprof.recording.script import exits, merging, muting, probes, profiler, threads
from memprof.recording.script.activity import Activity, Kind, Work
from memprof.recording.script.counters import Counters
from memprof.recording.script.failures import failure_in
from memprof.recording.script.run_warnings import RunWarnings
from memprof.recording.script.schedule import Reason, Request, Schedule
from memprof.recording.script.serials import Serials
from memprof.recording.script.step_counter import StepCounter, Update
from memprof.recording.script.tracer_budget import TracerBudget, is_debugged
from memprof.recording.script.window import Entry, Recorded, Window
from memprof.trace import NONE, Strings, Trace
from memprof.trace.collector import collector_paused

_LIVE_SCAN_IN_OPERATORS = 2500  # what opening and closing a window costs, about
_MOST_CAUGHT_FAILURES = 4
_MOST_PEEKS = 3  # in a turn
_GROWN, _GROWN_MUCH = 1.01, 1.5
_OCCASIONS = {
    Work.CALL: Occasion.CALL,
    Work.BACKWARD: Occasion.BACKWARD,
    Work.UPDATE: Occasion.STEP,
}


class WindowController:
    def __init__(
        self,
        request: Request,
        deliver: Callable[[Trace], None],
        pull: Callable[[bool], None],
    ) -> None:
        self.run_warnings, self.signals = RunWarnings(), Signals()
        self._has_rival = False  # the script's torch profiler is prepared or running
        self._is_overrun = False  # it was started on another thread during this window
        self._deliver = deliver
        self.step_counter = StepCounter()
        self._schedule = Schedule(request, self.step_counter)
        self._counters, self._serials = Counters(), Serials()
        self._tracer_budget = TracerBudget(self._is_displaced, pull)
        self._window: Window | None = None
        self._recorded: dict[int, Recorded] = {}  # by the number of the window
        self._prefixes: dict[int, str] = {}
        self._closer: Callable[[], object] | None = None  # the optimizer that ended the last step
        self._rising: tuple[int, str] | None = None  # a recorded failure that may come by again
        self._worker: int | None = None  # the thread of the latest activity
        self.has_begun = self._has_trained = self._is_turn_recorded = False
        self._peeks = self._failures = self._delivered_top = self._recorded_top = 0
        self._steps_asked = request.skip + request.steps
        self._simulated_operators, self._operators_at_growth = request.simulated_operators, 0

    def count_cpu_memory(self) -> None:
        self._counters.start_on_cpu()

    def is_open_here(self) -> bool:
        return self._window is not None and self._window.thread == threading.get_ident()

    def is_free_here(self) -> bool:
        return self._window is None or self.is_open_here()

    def note_profiler(self, is_running: bool) -> None:
        self._has_rival = is_running
        if is_running and self._window:
            self._is_overrun, self.run_warnings.rival = True, "torch profiler"

    def untie(self) -> None:
        self._tracer_budget.untie()

    def begin(self, activity: Activity) -> None:
        self._rising, self._worker = None, threading.get_ident()
        self._has_trained |= activity.kind.work is not Work.CALL
        if not self.has_begun:
            self.has_begun = True
            self._counters.read(NONE)
        if turn := self.step_counter.ended_turn(activity.kind):
            self._end_turn(turn)
        if self._schedule.wants(activity, self._has_grown()):
            self._open()
        else:
            self._close()

    def _has_grown(self) -> bool:
        """A small rise is recorded only once as much work has run as another window costs."""
        if self._simulated_operators is None:
            return False
        operators = self._simulated_operators()
        is_due = operators - self._operators_at_growth >= _LIVE_SCAN_IN_OPERATORS
        has_grown = self._counters.top > self._recorded_top * (_GROWN if is_due else _GROWN_MUCH)
        self._operators_at_growth = operators if has_grown else self._operators_at_growth
        return has_grown

    def look(self, work: Work, frame: FrameType, arguments: list[object]) -> None:
        if self._window and self._window.profiler and not self._is_overrun:
            passed = () if work is Work.UPDATE else arguments
            self._window.scanner.look(_OCCASIONS[work], frame, passed)

    def glance(self, frame: FrameType) -> None:
        if self._window and self._window.profiler and self.is_open_here() and not self._is_overrun:
            self._window.scanner.look(Occasion.INNER_CALL, frame)

    def end(self, activity: Activity, error: BaseException | None) -> None:
        if self._peeks < _MOST_PEEKS and activity.kind.work is not Work.UPDATE:
            self._peeks += 1
            self._counters.peek()
        self._enter(activity)
        if error is not None:
            self.fail(error, is_fatal=False)
        elif activity.kind.work is Work.UPDATE:
            self._updated(activity)
        if self._is_displaced():
            self._close()
        if self._window:
            self._tracer_budget.tie()

    def interrupt(self, activity: Activity | None) -> None:
        """The window closes early, perhaps inside `activity`. The next activity opens another."""
        if activity:
            self._enter(activity)
        self._close()
        self._schedule.charge(_LIVE_SCAN_IN_OPERATORS)

    def note_ending(self, error: BaseException) -> None:
        """Takes an exception that ends the script, or the calling thread."""
        run_warnings, is_early = self.run_warnings, self.step_counter.step < self._steps_asked
        is_central = threading.get_ident() in (self._worker, threading.main_thread().ident)
        if name := exits.failure_name(error):
            run_warnings.error, run_warnings.error_step = name, None
            run_warnings.has_failed |= is_central or is_early
        elif is_central:
            has_all_updates = self.step_counter.updates >= self._steps_asked
            progress = exits.Progress(not is_early, has_all_updates, self._has_trained)
            run_warnings.skipped_work = run_warnings.skipped_work or exits.skipped_work(
                error, progress
            )

    def fail(self, error: BaseException, is_fatal: bool) -> None:
        failure, window = failure_in(error), self._window if self.is_open_here() else None
        if is_fatal and not isinstance(error, SystemExit):
            self.run_warnings.error_step = None if window or failure else self.step_counter.step
        if failure is None or failure.identity == self._rising:
            return
        self._failures += 1
        if self._failures > _MOST_CAUGHT_FAILURES and not is_fatal:
            return
        self._rising = failure.identity
        if window:
            seen = window.failures
            window.entries.append(self._entry(window.mark(), None, Reason.FAILURE))
            self._close()
            if window.failures > seen:
                return
        with self._standing_still():
            live_scan = Window(self._serials, self._prefixes)
            live_scan.entries.append(self._entry(live_scan.fail(failure), None, Reason.FAILURE))
            self.run_warnings.has_rounded_request = failure.is_rounded
            self.run_warnings.saw_work = True
            self._keep(live_scan)

    def finish(self) -> None:
        self.run_warnings.is_finished = True
        self.run_warnings.trained = self.step_counter.updates > 0
        if self.step_counter.updates <= self._schedule.skip:
            self.run_warnings.ended_after = self.step_counter.updates
        if self.is_open_here():
            self._close(delivers=False)
        self._counters.read(self.step_counter.step, is_last=True)
        self._tell()

    def take_stock(self) -> None:
        """As the script's main code ends. What is alive then is recorded if it is more than any
        window has shown, which gives away a leak that is too rare for them."""
        if self._window or (
            self._recorded and plain_bytes() <= merging.highest(self._recorded.values())
        ):
            return
        with self._standing_still():
            live_scan = Window(self._serials, self._prefixes)
            entry = self._entry(live_scan.fail(None), None, Reason.END)
            live_scan.entries.append(entry._replace(updates=max(entry.updates - 1, 0)))
            found = live_scan.recorded()
            is_higher = merging.highest([found]) > merging.highest(self._recorded.values())
            if is_higher or (not self._recorded and machine.allocator_totals()):
                self._recorded[live_scan.number] = found

    def drop(self) -> None:
        """Switches everything off, and reads nothing."""
        if not (self._window and self.is_open_here()):
            return
        self._tracer_budget.untie()
        muting.stop()
        probes.thread.is_recorded = False
        if self._is_overrun and self._has_rival:  # Kineto has one trace, which is now the script's
            if self._window.profiler and not self._window.profiler.is_displaced():
                sys.setprofile(None)
            return
        window, self._window = self._window, None
        is_overrun, self._is_overrun = self._is_overrun, False
        window.discard(is_overrun)

    def disown(self) -> None:
        """In a forked child, stopping the profiler could wait for a lock that no one will free."""
        if self._window and self._window.profiler and self.is_open_here():
            self._tracer_budget.untie()
            muting.stop()
            sys.setprofile(None)
            self._window.profiler.restore()
            self._window.unwatch()
        self._window = None

    def _end_turn(self, turn: set[Kind]) -> None:
        self._peeks = 0
        if not self.step_counter.updates:
            self._read_counters(self.step_counter.iterations - 1)
        was_recorded, self._is_turn_recorded = self._is_turn_recorded, False
        if not was_recorded:
            return
        self._recorded_top = self._counters.top
        if self._schedule.should_read() and self._window:
            self._read(self._window)
        if self._schedule.cuts(turn):
            self.run_warnings.was_cut = True
            self._close()

    def _updated(self, activity: Activity) -> None:
        step_counter, schedule = self.step_counter, self._schedule
        window = self._window if self._window and self._window.entries else None
        if not step_counter.updates:
            self._counters.restart_steps()
        if self._closer and self._closer() is None:
            step_counter.replace_optimizer()
        outcome = step_counter.updated(activity.kind.subject)
        if outcome is Update.WITHIN_STEP:
            return
        self._closer = activity.optimizer
        self._peeks, self._is_turn_recorded = 0, False
        self._read_counters(step_counter.updates - 1)
        self._recorded_top = self._counters.top
        if window and outcome is Update.EXTENDS_FIRST:
            window.entries[:] = [e._replace(updates=0, ends_step=False) for e in window.entries]
        if window:
            window.entries[-1] = window.entries[-1]._replace(ends_step=True)
            if schedule.reason is Reason.STEADY and outcome is Update.ENDS_STEP:
                schedule.steady_left -= not self._is_overrun
        ended = schedule.reason
        if window and schedule.next_reason() is ended:
            self._read(window)
        else:
            self._close()
        schedule.begin_step()
        if (
            schedule.reason is not None
        ):  # from here, so that the step has its batch and its zero_grad
            if schedule.reason is Reason.STEADY and not self._window and ended is Reason.WARM_UP:
                self._prefixes = {}
            self._open()

    def _enter(self, activity: Activity) -> None:
        if self._window and self._schedule.reason is not None and not self._is_overrun:
            entry = self._entry(self._window.mark(), activity.kind, self._schedule.reason)
            self._window.entries.append(entry)
            self._schedule.recorded(activity)
            self._is_turn_recorded = self.run_warnings.saw_work = True

    def _entry(self, mark: int, kind: Kind | None, reason: Reason) -> Entry:
        return Entry(mark, self.step_counter.updates, self.step_counter.iterations, kind, reason)

    def _open(self) -> None:
        if self._window:
            return
        if rival := "torch profiler" if self._has_rival else profiler.rival():
            self.run_warnings.rival = rival
            return
        if is_debugged() and threading.current_thread() is not threading.main_thread():
            self.run_warnings.rival = (
                "debugger or coverage tool"  # nothing would tell the thread's end
            )
            return
        with self._standing_still():
            self.run_warnings.has_threads |= threads.others_at_work()
            self._window = Window(self._serials, self._prefixes)
            self._counters.include(self._serials.storages_on("cpu"))
            muting.start()
            probes.thread.is_recorded = True
            self._window.start()

    def _read(self, window: Window) -> None:
        if self._is_overrun:
            self.drop()
            return
        with self._standing_still():
            self._schedule.charge(window.stop(for_good=False))
            self._keep(window)
            window.start()

    def _close(self, delivers: bool = True) -> None:
        if self._is_overrun:
            self.drop()
        elif window := self._window:
            with self._standing_still():
                self._tracer_budget.untie()
                muting.stop()
                probes.thread.is_recorded = False
                self._schedule.charge(window.stop(for_good=True))
                self._window = None
                self._counters.include(self._serials.storages_on("cpu"))
                self.run_warnings.has_threads |= threads.others_at_work()
                if window.entries:
                    self._keep(window, delivers)

    def _standing_still(self) -> AbstractContextManager[None]:
        """The profiler is off, and would miss a tensor that the collector freed."""
        self.signals.hold()
        return collector_paused()

    def _is_displaced(self) -> bool:
        return bool(self._window and self._window.profiler and self._window.profiler.is_displaced())

    def _read_counters(self, step: int) -> None:
        """A job that is killed later should leave its peak too, but saving takes time."""
        self._counters.read(step)
        if not self._window and step.bit_count() == 1 and self._counters.top > self._delivered_top:
            with self._standing_still():
                self._tell()

    def _keep(self, window: Window, delivers: bool = True) -> None:
        self._recorded[window.number] = window.recorded()
        kept = merging.needed(list(self._recorded.values()), self.step_counter)
        self._recorded = {key: each for key, each in self._recorded.items() if each in kept}
        if delivers:
            self._tell()

    def _tell(self) -> None:
        if not self._recorded or (self._simulated_operators and not self.run_warnings.is_finished):
            return
        self.run_warnings.has_ignored = self._schedule.has_ignored
        self.run_warnings.cpu_problem = self._counters.cpu_problem
        trace = merging.merge_windows(
            list(self._recorded.values()), self.step_counter, self._schedule.last_missed
        )
        strings, self._delivered_top = Strings(trace.strings.texts), self._counters.top
        self._deliver(
            replace(
                trace,
                readings=self._counters.table(strings),
                strings=strings,
                notes=(*self.run_warnings.notes(), *trace.notes),
                caveat=self.run_warnings.caveat(self._counters.has_accelerator) or trace.caveat,
            )
        )
