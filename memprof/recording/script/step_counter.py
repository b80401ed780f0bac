"""Counting a script's steps as they happen.

A step ends with an optimizer's update. A turn ends when an activity comes round again, and where
no optimizer runs, each turn is a step.
"""

from enum import Enum, auto

from memprof.recording.script.activity import Kind, Work

_MOST_KINDS_IN_A_TURN = 1000  # a script that makes a new model for each call repeats nothing


class Update(Enum):
    WITHIN_STEP = auto()
    ENDS_STEP = auto()
    EXTENDS_FIRST = auto()  # the first step, taken for finished, had another optimizer to come


class StepCounter:
    def __init__(self) -> None:
        self.updates = 0  # steps that an optimizer has ended
        self.iterations = 0
        self._in_turn: set[Kind] = set()
        self._in_step: set[int] = set()  # optimizers
        self._in_first: set[int] = set()
        self._closer: int | None = None

    @property
    def step(self) -> int:
        """The one in progress."""
        return self.updates or self.iterations

    def ended_turn(self, kind: Kind) -> set[Kind]:
        """Takes an activity that begins. Gives the kinds of the turn that this ends, if any."""
        ended: set[Kind] = set()
        is_repeat = kind in self._in_turn or len(self._in_turn) >= _MOST_KINDS_IN_A_TURN
        if is_repeat and kind.work is not Work.UPDATE:
            ended, self._in_turn = self._in_turn, set()
            self.iterations += 1
        self._in_turn.add(kind)
        return ended

    def replace_optimizer(self) -> None:
        """The one that ended steps is gone, as when the next fold begins."""
        self._closer, self._in_first = None, set()

    def updated(self, optimizer: int) -> Update:
        """With several optimizers, a step ends with the last one to run before any runs again.
        If that one rests, the one that goes on takes its place."""
        is_newcomer = self._in_first and optimizer not in self._in_first
        if self.updates == 1 and is_newcomer and not self._in_step:
            outcome = Update.EXTENDS_FIRST
        elif self._closer in (None, optimizer) or optimizer in self._in_step:
            outcome = Update.ENDS_STEP
            self.updates += 1
        else:
            self._in_step.add(optimizer)
            return Update.WITHIN_STEP
        if self.updates == 1:
            self._in_first.add(optimizer)
        self._closer, self._in_step, self._in_turn = optimizer, set(), set()
        self.iterations += 1
        return outcome
