"""When a script that has not come to its end must be stopped."""

import time
from collections import defaultdict, deque

from memprof.recording.script.activity import ActivityKind, WorkType
from memprof.semantics.libraries import GENERATING
from memprof.simulation import locations, optimizers
from memprof.simulation.skipping.job import Job
from memprof.simulation.skipping.sites import training_calls

_MAX_CALLS, _MAX_OPERATORS = 20_000, 2_000_000  # before the first steps are done
_MAX_OPERATORS_WITHOUT_A_MODEL = 500_000
# A loop in a library that is not rewritten cannot skip. One that trains may evaluate later, and
# runs until the time limit. Any other is stopped once it has repeated itself.
_QUIET_STEPS, _QUIET_OPERATORS = 100, 20_000


class Limits:
    def __init__(self, job: Job) -> None:
        self._job, self._device, self._first = job, job.device, job.first
        self._deadline: float | None = None  # set when the first steps are done
        self._is_deadline_for_training = False
        self._operators_at_work = self._operators_at_update = self._turn_of_update = 0
        self._peak = self._step_of_peak = 0
        self._levels: defaultdict[ActivityKind, deque[int]] = defaultdict(lambda: deque(maxlen=10))
        self._is_growing = False
        self.out_of_time = f"it was stopped by --time-limit {job.budget.seconds:g}"

    def after_work(self, kind: ActivityKind) -> None:
        first, memory = self._first, self._device.memory
        self._operators_at_work = self._device.operators
        if kind.work is WorkType.UPDATE:
            self._operators_at_update = self._device.operators
            self._turn_of_update = first.step_counter.iterations
        if memory.run_peak.allocated > self._peak or first.simulated < self._step_of_peak:
            self._peak, self._step_of_peak = memory.run_peak.allocated, first.simulated
        earlier, level = self._levels[kind], memory.levels.allocated
        self._is_growing = bool(earlier) and level > earlier[0]
        earlier.append(level)
        trains = optimizers.were_made()
        if first.are_done and (self._deadline is None or trains > self._is_deadline_for_training):
            self._deadline = time.monotonic() + self._job.budget.seconds
            self._is_deadline_for_training = trains

    def is_time_up(self) -> bool:
        is_set = self._first.are_done and self._deadline is not None
        return is_set and time.monotonic() >= (self._deadline or 0)

    def reason_to_stop(self) -> str | None:
        """Asked before a model call, a backward pass or an update."""
        if self.is_time_up():
            return self.out_of_time
        if not self._first.are_done:
            return "it was stopped in a long run without a step" if self._is_too_long() else None
        if self._repeats_in_a_library() and not _is_generating():
            return "it was stopped in a loop whose steps cannot be skipped"
        return None

    def reason_to_stop_outside_work(self) -> str | None:
        operators = self._device.operators - self._operators_at_work
        if operators > _MAX_OPERATORS_WITHOUT_A_MODEL:
            return "it was stopped in a long loop with no model in it"
        return None

    def _is_too_long(self) -> bool:
        first = self._first
        calls = first.step_counter.iterations - self._turn_of_update
        if calls >= max(_MAX_CALLS, first.wanted) and self._job.steps_at_loop < _MAX_CALLS // 2:
            return not self._job.coverage.has_skipped
        is_accumulating = first.has_run_backward and not first.updates
        operators = self._device.operators - self._operators_at_update
        return operators > _MAX_OPERATORS and not is_accumulating

    def _repeats_in_a_library(self) -> bool:
        job, first = self._job, self._first
        if self._is_growing or first.updates or (training_calls and not first.has_run_backward):
            return False
        steps = first.simulated - max(job.steps_at_loop, self._step_of_peak)
        operators = self._device.operators - job.operators_at_loop
        return operators > _QUIET_OPERATORS and steps >= _QUIET_STEPS


def _is_generating() -> bool:
    """Past the first token of a text, whose cache is largest at the last. The frame is marked,
    since keeping it would keep its tensors."""
    frames = [frame for frame in locations.frames() if frame.f_code.co_name == GENERATING]
    if not frames:
        return False
    was_seen, frames[-1].f_trace_lines = not frames[-1].f_trace_lines, False
    return was_seen
