"""Tells when a simulation's peak has grown enough to be recorded again."""

from collections.abc import Callable

from memprof.recording.script.counters import Counters
from memprof.recording.script.schedule import WINDOW_COST_IN_OPERATORS

_GROWN, _GROWN_MUCH = 1.01, 1.5


class PeakGrowth:
    """`count_operators` returns how many have been simulated. It is None for a real run."""

    def __init__(self, counters: Counters, count_operators: Callable[[], int] | None) -> None:
        self._counters, self._count_operators = counters, count_operators
        self._known_peak = self._peak_of_recorded_step = self._operators_at_growth = 0

    def note_recorded_iteration(self) -> None:
        self._known_peak = self._counters.total_peak

    def note_step(self, was_recorded: bool) -> None:
        self._known_peak = self._counters.total_peak
        if was_recorded:
            self._peak_of_recorded_step = self._known_peak

    def has_grown(self) -> bool:
        """A small rise counts only after as many operators have run as another window costs."""
        if self._count_operators is None:
            return False
        self._counters.sample_peaks()  # skipped steps may just have raised them
        operators, peak = self._count_operators(), self._counters.total_peak
        is_due = operators - self._operators_at_growth >= WINDOW_COST_IN_OPERATORS
        has_grown = peak > self._known_peak * (_GROWN if is_due else _GROWN_MUCH)
        has_grown |= peak > self._peak_of_recorded_step * _GROWN_MUCH > 0
        self._operators_at_growth = operators if has_grown else self._operators_at_growth
        return has_grown
