"""Counts a script's steps as they happen.

A step ends with an optimizer's update. An iteration ends when a kind of activity repeats. If no
optimizer runs, each iteration is a step.
"""

from enum import Enum, auto

from memprof.recording.script.activity import ActivityKind, WorkType

_MAX_KINDS_PER_ITERATION = 1000  # a script that makes a new model for each call never repeats


class UpdateOutcome(Enum):
    WITHIN_STEP = auto()
    ENDS_STEP = auto()
    EXTENDS_FIRST = auto()  # the first step seemed finished, but another optimizer followed


class StepCounter:
    def __init__(self) -> None:
        self.updates = 0  # steps that an optimizer has ended
        self.iterations = 0
        self._in_iteration: set[ActivityKind] = set()
        self._in_step: set[int] = set()  # optimizers
        self._in_first_step: set[int] = set()
        self._last_optimizer: int | None = None

    @property
    def step(self) -> int:
        """The number of the step in progress."""
        return self.updates or self.iterations

    def begin_activity(self, kind: ActivityKind) -> set[ActivityKind]:
        """Counts an activity. If it starts a new iteration, returns the last iteration's kinds."""
        ended: set[ActivityKind] = set()
        is_repeat = (
            kind in self._in_iteration or len(self._in_iteration) >= _MAX_KINDS_PER_ITERATION
        )
        if is_repeat and kind.work is not WorkType.UPDATE:
            ended, self._in_iteration = self._in_iteration, set()
            self.iterations += 1
        self._in_iteration.add(kind)
        return ended

    def replace_optimizer(self) -> None:
        """Forgets the optimizer that ended steps, once it is deleted, as between two folds."""
        self._last_optimizer, self._in_first_step = None, set()

    def count_update(self, optimizer: int) -> UpdateOutcome:
        """Counts an optimizer's update, and returns whether it ends a step.

        With several optimizers, a step ends with the last to run before any runs again. If that
        optimizer stops running, the optimizer that repeats ends the steps instead.
        """
        is_new_optimizer = self._in_first_step and optimizer not in self._in_first_step
        if self.updates == 1 and is_new_optimizer and not self._in_step:
            outcome = UpdateOutcome.EXTENDS_FIRST
        elif self._last_optimizer in (None, optimizer) or optimizer in self._in_step:
            outcome = UpdateOutcome.ENDS_STEP
            self.updates += 1
        else:
            self._in_step.add(optimizer)
            return UpdateOutcome.WITHIN_STEP
        if self.updates == 1:
            self._in_first_step.add(optimizer)
        self._last_optimizer, self._in_step, self._in_iteration = optimizer, set(), set()
        self.iterations += 1
        return outcome
