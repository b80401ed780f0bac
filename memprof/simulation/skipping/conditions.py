"""Predicting the iteration in which one of a loop's conditions next changes.

A schedule comes down to arithmetic on a number that rises with the steps: `step % 500 == 0`,
`epoch >= 10`, `step in milestones`, `time.time() - last > 600`. The operands are observed in each
step, and followed along a straight line.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

NUMBERS = frozenset({int, float, np.int32, np.int64, np.float32, np.float64})
_MAX_CONDITIONS = 4096
_TIMES_ALWAYS_REACHED = 2  # the second time shows the conditions nested in this one
_MAX_MILESTONES, _MAX_TRIES, _MAX_CLEARINGS = 16, 4, 50


class Test(Enum):
    COMPARISON = auto()
    MEMBERSHIP = auto()
    MODULO = auto()


class Key(NamedTuple):
    site: int
    caller: int
    test: Test
    divisor: float


class _Point(NamedTuple):
    iteration: int
    left: float
    right: float


class Change(NamedTuple):
    iteration: float  # by the end of which it has happened
    key: Key


_order = count()
_latest: dict[Key, tuple[int, float, float]] = {}
_last_modulo: list[tuple[int, float, float]] = []  # its site and operands, until a comparison
_multiples: Counter[Key] = Counter()  # how often a modulo has been zero
# For each loop's site: that count, and the bytes that the loop's step kept at the last multiple.
_gains: defaultdict[int, dict[Key, tuple[int, int]]] = defaultdict(dict)


def observe(site: int, caller: int, test: Test, left: float, right: float) -> None:
    """Notes a condition's operands. `n % 6 == 5` also counts as the modulo `(n - 5) % 6`."""
    key = Key(site, caller, test, right if test is Test.MODULO else 0)
    if test is Test.COMPARISON and _last_modulo:
        inner, number, divisor = _last_modulo.pop()
        if abs(site - inner) == 1 and number % divisor == left and 0 < right < divisor:
            observe(site, caller, Test.MODULO, number - right, divisor)
            _last_modulo.clear()
    elif test is Test.MODULO:
        _last_modulo[:] = [(site, left, right)]
    if key in _latest or len(_latest) < _MAX_CONDITIONS:
        _latest[key] = next(_order), left, right
        if test is Test.MODULO and left % right == 0:
            _multiples[key] += 1


def slope(points: Sequence[tuple[int, float]], tolerance: float = 1e-9) -> tuple[float, bool]:
    """The change in each iteration, or 0 unless it always goes one way; and whether it is exact."""
    slopes = [(b - a) / (j - i) for (i, a), (j, b) in pairwise(points)]
    if not slopes or not (all(each > 0 for each in slopes) or all(each < 0 for each in slopes)):
        return 0, not any(slopes)
    mean = (points[-1][1] - points[0][1]) / (points[-1][0] - points[0][0])
    is_exact = math.isclose(min(slopes), max(slopes), rel_tol=tolerance)
    return (mean, is_exact) if math.isfinite(mean) else (0, False)


class Conditions:
    """Those that one run of a loop has evaluated."""

    def __init__(self, site: int) -> None:
        self._gains = _gains[site]
        self._points: defaultdict[Key, deque[_Point]] = defaultdict(lambda: deque(maxlen=3))
        self._met: Counter[Key] = Counter()  # how often a comparison's operands have met
        self._failed_tries: Counter[Key] = Counter()
        self._clearing: set[Key] = set()  # they changed in a step that freed what had grown
        self._aim: Change | None = None
        self._since = next(_order)
        self._level: int | None = None
        self._fired: dict[Key, int] = {}  # in the last step, with the bytes that it gained
        self.unreached: set[int] = set()  # sites whose operands skipping does not move

    def forget_unread(self) -> None:
        self._since = next(_order)

    def read(self, iteration: int, level: int, was_cleared: bool) -> None:
        """Takes the end of a step, and the bytes allocated then."""
        met = self._met.copy()
        gained = 0 if self._level is None else level - self._level
        # What a step keeps shows only in the next, if a variable held it anyway.
        for key, earlier in self._fired.items():
            self._gains[key] = self._gains[key][0], earlier + gained
        self._fired = {}
        for key, (order, left, right) in list(_latest.items()):
            if order > self._since:
                self._add(key, _Point(iteration, float(left), float(right)))
                times, gain = self._gains.get(key, (0, 0))
                if times != _multiples[key]:
                    self._gains[key] = _multiples[key], max(gain, gained)
                    if self._level is not None:
                        self._fired[key] = gained
        if was_cleared:
            self._clearing.update(self._met - met, self._fired)
        if self._aim and self._aim.iteration <= iteration:
            self._failed_tries[self._aim.key] += 1
        self._aim, self._level = None, level
        self.forget_unread()

    def _add(self, key: Key, point: _Point) -> None:
        points = self._points[key]
        if points and key.test is not Test.MODULO:
            before, now = points[-1].right - points[-1].left, point.right - point.left
            if before and before * now <= 0:
                self._met[key] += 1
                self._failed_tries[key] = -1
        if self._aim and self._aim.key == key and len(points) == points.maxlen:
            speed, is_exact = self._speed(key)
            moved = _position(key, point) - _position(key, points[-1])
            expected = speed * (point.iteration - points[-1].iteration)
            if is_exact and 0 < moved / expected < 0.5:
                self.unreached.add(key.site)
                self._failed_tries[key] = _MAX_MILESTONES
        points.append(point)

    def _speed(self, key: Key) -> tuple[float, bool]:
        """Of the left operand against the right. One that jumps now and then is taken to rest."""
        points = self._points[key]
        left, is_exact = slope([(each.iteration, each.left) for each in points])
        right, is_right_exact = slope([(each.iteration, each.right) for each in points])
        if key.test is not Test.COMPARISON or (left and not is_right_exact):
            return left, is_exact
        return left - right, is_exact and is_right_exact

    def changes(self, iteration: int, projected_gain: float) -> Iterator[Change]:
        """Those after `iteration` that are worth simulating. A periodic one always is while its
        step keeps more than `projected_gain` bytes, since skipping it would lose that memory."""
        for key, points in self._points.items():
            speed, _ = self._speed(key)
            if not speed or not self._is_wanted(key, projected_gain):
                continue
            last = points[-1]
            if key.test is Test.MODULO:
                distance = -last.left % math.copysign(last.right, speed) or last.right
                wait = abs(distance / speed)
            elif not (wait := (last.right - last.left) / speed):
                wait = 1  # `>` changes only in the next
            if not 0 < wait < math.inf:
                continue
            if last.iteration + wait <= iteration:  # it is evaluated only now and then
                every = last.iteration - points[-2].iteration
                wait = ((iteration - last.iteration) // every + 1) * every
            yield Change(last.iteration + round(wait, 6), key)

    def _is_wanted(self, key: Key, projected_gain: float) -> bool:
        if key.test is Test.MODULO:
            times, gain = _multiples[key], self._gains.get(key, (0, 0))[1]
            most = _MAX_CLEARINGS if key in self._clearing else _TIMES_ALWAYS_REACHED
            is_needed = times < most or gain > projected_gain
            return is_needed and self._failed_tries[key] < times + _MAX_TRIES
        most = _MAX_MILESTONES if key.test is Test.MEMBERSHIP else _TIMES_ALWAYS_REACHED
        most = 2 * _MAX_CLEARINGS if key in self._clearing else most
        return self._met[key] < most and self._failed_tries[key] < _MAX_TRIES

    def note_projection(self, level: int) -> None:
        """Takes the bytes allocated after a skip, which its conditions did not keep."""
        self._level = level

    def aim_at(self, change: Change) -> None:
        self._aim = change

    @property
    def is_aiming(self) -> bool:
        return self._aim is not None


def _position(key: Key, point: _Point) -> float:
    return point.left - point.right * (key.test is Test.COMPARISON)
