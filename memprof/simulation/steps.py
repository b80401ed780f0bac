"""Counting a script's steps, and telling when its first ones have run."""

from collections import Counter

from memprof.recording.script.activity import ActivityKind, WorkType
from memprof.recording.script.step_counter import StepCounter
from memprof.simulation import optimizers
from memprof.simulation.device import Device

_MAX_EXTRA_STEPS = 50  # to wait for an optimizer that steps less often than another


class FirstSteps:
    """The first steps are the `wanted` number, and more until every optimizer has its state."""

    def __init__(self, device: Device, wanted: int) -> None:
        self._device, self.wanted = device, wanted
        self.step_counter = StepCounter()
        self.has_run = self.has_run_backward = self._has_trained = False
        self.updates = 0  # as `step_counter` counts them, but without the skipped ones
        self._calls = self._peak_of_first_passes = 0
        self._steps: Counter[int] = Counter()  # of each optimizer
        self._updates_before = 0

    @property
    def simulated(self) -> int:
        """Steps, or model calls where no optimizer has stepped."""
        return self.updates or self._calls

    @property
    def are_done(self) -> bool:
        return (
            self._has_trained if optimizers.were_made() else self.step_counter.step >= self.wanted
        )

    def before_work(self) -> None:
        self._updates_before = self.step_counter.updates

    def after_work(self, kind: ActivityKind, step_counter: StepCounter) -> None:
        self.step_counter, self.has_run = step_counter, True
        self.updates += step_counter.updates - self._updates_before
        self._calls += kind.work is WorkType.CALL
        self.has_run_backward |= kind.work is not WorkType.CALL  # an update may hold one
        if kind.work is WorkType.UPDATE:
            self._steps[kind.subject] += 1
            extra = step_counter.updates - self.wanted
            self._has_trained = self._has_trained or (
                extra >= _MAX_EXTRA_STEPS or (extra >= 0 and not self.misses_an_optimizer())
            )
        elif not step_counter.updates:
            self._peak_of_first_passes = self._device.memory.run_peak.allocated

    def misses_an_optimizer(self) -> bool:
        return optimizers.are_waiting(self._steps)

    def second_step(self) -> int:
        """Estimates the peak of a second step, with the optimizer's state, if only one has run."""
        if self.step_counter.updates != 1:
            return 0
        passes = self._peak_of_first_passes or self._device.memory.run_peak.allocated
        return passes + optimizers.state_bytes()
