"""Decides which of a script's activities to record."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from memprof.recording.script.activity import Activity, ActivityKind, WorkType
from memprof.recording.script.step_counter import StepCounter

# Limits on one loop inside a step, in operators, so that they are the same on any machine.
_MAX_OPERATORS, _MAX_OPERATORS_OF_NEW_PASS = 12_000, 100_000
WINDOW_COST_IN_OPERATORS = 2500  # the approximate cost of opening and closing a window
MIN_ITERATIONS = 3  # enough to see growth
WARM_UP_STEPS = 2  # recorded in case the script ends or is killed early
_MAX_NEW_KINDS = 4  # per mode, so that training passes cannot crowd out evaluation
_LARGER = 1.5
_FIRST_MARGIN, _MARGIN_STEP, _LAST_MARGIN = 1.02, 0.04, 1.25
_MAX_KINDS = 1000  # a script may make a new model for each call


class Reason(StrEnum):
    WARM_UP = "the warm-up"
    STEADY = ""
    EVALUATION = "a pass without training"
    OPTIMIZER = "another optimizer"
    NEW_PASS = "a new kind of pass"
    LARGER = "a larger input or a longer loop"
    PEAK = "what was alive at the run's peak"
    GROWTH = "what was alive after memory had grown"
    END = "what was alive at its end"
    FAILURE = "running out of memory"


class ScheduleOptions(NamedTuple):
    skip: int
    steps: int
    seconds: float | None
    # Returns a simulation's count of operators so far. If given, a loop is recorded again when it
    # raises the device's peak, and the trace is delivered only at the end.
    simulated_operators: Callable[[], int] | None = None


@dataclass
class _LoopCost:
    """What recording has cost since the step began, or since its last loop was cut short."""

    began: float = field(default_factory=time.monotonic)
    limit: int = _MAX_OPERATORS
    operators: int = 0
    iterations: int = 0
    iterations_flushed: int = 0


class _InputSizes:
    """Notices an input that is larger than every earlier one, in elements or along an axis."""

    def __init__(self) -> None:
        # Inputs are compared with those that have as many axes, so that the axes correspond.
        self._largest: dict[tuple[ActivityKind, int], tuple[int, ...]] = {}
        self._growing: set[ActivityKind] = set()
        self._margin = _FIRST_MARGIN

    def is_new_largest(self, activity: Activity) -> bool:
        """Notes an activity's input, and returns whether it exceeds the largest by the margin.

        An input that grows with every call, as in generation, counts only the first time.
        """
        sizes, key = (activity.elements, *activity.axes), (activity.kind, len(activity.axes))
        largest = self._largest.get(key)
        if largest is None:
            if len(self._largest) < _MAX_KINDS:
                self._largest[key] = sizes
            return False
        self._largest[key] = tuple(map(max, sizes, largest))
        if self._largest[key] == largest:
            self._growing.discard(activity.kind)
            return False
        was_growing = activity.kind in self._growing
        self._growing.add(activity.kind)
        pairs = zip(sizes, largest, strict=True)
        return not was_growing and any(new > old * self._margin for new, old in pairs)

    def raise_margin(self) -> None:
        """Called for each larger input that is recorded, so that random lengths cost little."""
        self._margin = min(self._margin + _MARGIN_STEP, _LAST_MARGIN)


class Schedule:
    """Records the warm-up, the requested steps, and any step with a new kind of pass or a larger
    input. Inside a step, a loop is recorded until it ends or has cost too much."""

    def __init__(self, request: ScheduleOptions, step_counter: StepCounter) -> None:
        self.skip, self._steps, self._seconds, _ = request
        self._step_counter, self.steady_left = step_counter, request.steps
        # For each loop whose recording was cut short, by step: its last unrecorded iteration.
        self.last_missed: dict[tuple[int, ActivityKind | None], int] = {}
        self.has_ignored_kinds = False
        self._largest: dict[ActivityKind, int] = {}  # each recorded kind's input, in elements
        self._input_sizes = _InputSizes()
        self._longest = Counter[ActivityKind]()  # each kind's most calls in a recorded step
        self._only_in_warm_up: set[ActivityKind] = set()
        self._admitted: defaultdict[tuple[WorkType, bool, bool], set[ActivityKind]] = defaultdict(
            set
        )
        self._optimizers: set[int] = set()
        self._new_in_step: set[ActivityKind] = set()
        self.reason: Reason | None = None
        self.begin_step()

    def begin_step(self) -> None:
        if self.reason is not None:
            self._forget_provisional_kinds()
        self.reason = self.next_reason()
        self._cut_kinds: set[ActivityKind] = set()
        self._calls: Counter[ActivityKind] = Counter()
        self._record_until = 0  # an iteration
        self._loop = _LoopCost()

    def _forget_provisional_kinds(self) -> None:
        """Forgets the kinds that must be recorded again when they next run.

        A pass in the warm-up may have been only a sanity check, and an optimizer has no state until
        its first step is over.
        """
        provisional = set()
        if not self.steady_left:
            provisional, self._only_in_warm_up = self._only_in_warm_up, set()
        first = {kind.subject for kind in self._new_in_step if kind.work is WorkType.UPDATE}
        if first - self._optimizers and self._step_counter.updates > 1:
            provisional |= self._new_in_step
        self._optimizers |= first
        self._new_in_step = set()
        self._largest = {kind: n for kind, n in self._largest.items() if kind not in provisional}

    def next_reason(self) -> Reason | None:
        """Returns why the next step is recorded from its start, or None if it is not."""
        if self._step_counter.updates < min(self.skip, WARM_UP_STEPS):
            return Reason.WARM_UP
        return (
            Reason.STEADY if self._step_counter.updates >= self.skip and self.steady_left else None
        )

    def should_record(self, activity: Activity, has_grown: bool = False) -> bool:
        kind, step_counter = activity.kind, self._step_counter
        is_new = kind not in self._largest
        is_larger = not is_new and (has_grown or activity.elements > self._largest[kind] * _LARGER)
        if not is_new:
            self._calls[kind] += 1
        if self._input_sizes.is_new_largest(activity) and (
            self.reason is None or kind in self._cut_kinds
        ):
            self._input_sizes.raise_margin()
            is_larger = not is_new
        if self.reason is not None and not is_new:
            self._longest[kind] = max(self._longest[kind], self._calls[kind])
        if kind in self._cut_kinds:
            if not step_counter.updates and step_counter.iterations == self.skip:
                self.reason, self._record_until = (
                    Reason.STEADY,
                    step_counter.iterations + self._steps,
                )
            elif is_larger and step_counter.iterations >= self._record_until:
                self.reason, self._record_until = Reason.LARGER, step_counter.iterations + 1
            if step_counter.iterations >= self._record_until:
                self.last_missed[step_counter.updates, kind] = step_counter.iterations
            return step_counter.iterations < self._record_until
        if (
            is_new
            and kind.work is not WorkType.BACKWARD
            and (self.reason is None or self._cut_kinds)
        ):
            return self._admits(kind)
        is_longer = self._calls[kind] > (self._longest[kind] + 1) * _LARGER
        if (is_larger or is_longer) and self.reason is None:
            self.reason = Reason.LARGER
            self._loop.limit = _MAX_OPERATORS_OF_NEW_PASS if is_longer else self._loop.limit
        return self.reason is not None

    def _admits(self, kind: ActivityKind) -> bool:
        same_mode = self._admitted[kind.work, kind.trains, kind.has_gradients]
        if kind not in same_mode and len(same_mode) >= _MAX_NEW_KINDS:
            self.has_ignored_kinds = True
            return False
        same_mode.add(kind)
        if self.reason in (None, Reason.LARGER):
            trains = kind.trains and kind.has_gradients
            self.reason = Reason.NEW_PASS if trains else Reason.EVALUATION
            self.reason = Reason.OPTIMIZER if kind.work is WorkType.UPDATE else self.reason
        return True

    def recorded(self, activity: Activity) -> None:
        kind = activity.kind
        if self.reason is not Reason.WARM_UP:
            self._only_in_warm_up.discard(kind)
        if kind not in self._largest:
            self._new_in_step.add(kind)
            if self.reason is Reason.WARM_UP:
                self._only_in_warm_up.add(kind)
            if self._step_counter.updates:
                self._loop.limit = _MAX_OPERATORS_OF_NEW_PASS
        self._largest[kind] = max(activity.elements, self._largest.get(kind, 0))

    def should_flush(self) -> bool:
        """Counts a recorded iteration, and returns whether to read the profiler now.

        Only reading the profiler tells what a loop has cost. Reading has a cost too, so the
        intervals grow.
        """
        loop = self._loop
        loop.iterations += 1
        unflushed = loop.iterations - loop.iterations_flushed
        expected = loop.operators * unflushed // max(loop.iterations_flushed, 1)
        is_due = unflushed * 2 >= loop.iterations_flushed or expected >= _MAX_OPERATORS // 2
        return is_due or self._is_over_budget(loop.operators + expected)

    def charge(self, operators: int) -> None:
        self._loop.operators += operators
        self._loop.iterations_flushed = self._loop.iterations

    def cuts_loop(self, iteration: set[ActivityKind]) -> bool:
        """Whether to stop recording this iteration's loop until the end of the step."""
        is_over = self._step_counter.iterations >= self._record_until
        if not (
            is_over if iteration & self._cut_kinds else self._is_over_budget(self._loop.operators)
        ):
            return False
        self._cut_kinds |= {kind for kind in iteration if kind in self._largest}
        self._loop = _LoopCost()
        return True

    def _is_over_budget(self, operators: int) -> bool:
        if self._loop.iterations < MIN_ITERATIONS:
            return False
        if self._seconds is not None:
            return time.monotonic() - self._loop.began > self._seconds
        return operators >= self._loop.limit
