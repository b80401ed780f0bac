"""Following a loop's memory, so that what it would gain in skipped iterations counts too."""

import math
from collections import deque
from itertools import accumulate, pairwise
from typing import NamedTuple

from memprof.simulation.memory import Memory
from memprof.simulation.skipping.conditions import slope

_MAX_READINGS = 512
_MIN_RISES = 3  # two may be unrelated
_NOTICEABLE = 0.001  # of the peak, or ten times that of the device
_ROUNDING = 0.2  # how much the allocator's block sizes may bend a straight line


class Trend(NamedTuple):
    """Memory rises by `bytes` once in `every` iterations."""

    bytes: float
    every: float
    last: float  # the iteration at which it last did
    times: int  # that it has been seen to

    def rises_until(self, iteration: float) -> int:
        return int(round((iteration - self.last) / self.every, 6))


class Overflow(NamedTuple):
    iteration: int
    bytes_per_iteration: float


def find_trend(readings: list[tuple[float, int]]) -> Trend | None:
    """Takes iterations and the memory after them. A rise counts if memory has stayed up since.
    The later half of the rises give the rate, since the first steps also set things up. A trend is
    over once two rises that were due have not come. If memory has twice fallen back by
    several rises, as when a list is cleared, only the lowest points count."""
    floor = list(accumulate((level for _, level in reversed(readings)), min))[::-1]
    rises = [
        (iteration, after)
        for (iteration, _), (before, after) in zip(readings[1:], pairwise(floor), strict=True)
        if after > before
    ]
    if len(rises) < 2:
        return None
    (first, low), (last, high) = rises[len(rises) // 2 - 1], rises[-1]
    count = len(rises) - len(rises) // 2
    size, every = (high - low) / count, (last - first) / count
    if readings[-1][0] >= last + 2 * every:
        return None
    troughs = [now for (_, before), now in pairwise(readings) if before - now[1] > 2 * size > 0]
    if len(troughs) >= 2 and max(level for _, level in readings[:-1]) >= readings[-1][1]:
        return find_trend(troughs)
    return Trend(size, every, last, len(rises))


class Growth:
    """Of one run of a loop.

    Blocks that outlive the step after their own show a leak, however much the batches vary. All
    allocated memory is the second measure, for a tensor that is replaced by a longer one. Readings
    leave out the projected rises, and the iterations that those took."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._kept: deque[tuple[float, int]] = deque(maxlen=_MAX_READINGS)
        self._total: deque[tuple[float, int]] = deque(maxlen=_MAX_READINGS)
        self._transient: deque[tuple[int, int]] = deque(maxlen=3)  # a step's peak above its end
        self._largest_transient = self._projected_bytes = self._steps_to_confirm = 0
        self._projected_iterations = self._projected_transient = 0.0
        self._first_block = self._previous_block = self._block = memory.allocations
        self._peak = memory.watch_peak()
        self._has_higher_peak = False
        self._found: Trend | None = None
        self._seen_projected = memory.projected
        self.level = 0
        self.was_cleared = False  # the last step freed what the trend had gained

    def read(self, iteration: int) -> None:
        """Takes the end of a simulated step."""
        memory, at = self._memory, iteration - self._projected_iterations
        memory.update_peaks()
        freed, self.level = self.level - memory.levels.allocated, memory.levels.allocated
        self.was_cleared = self._found is not None and freed > 2 * self._found.bytes
        recent = sum(size for _, size in memory.blocks_since(self._block))
        recent += max(memory.projected - self._seen_projected, 0)  # by an inner loop
        self._seen_projected = memory.projected
        transient, self._peak.bytes = self._peak.bytes - self.level, self.level
        if self._found and self.was_cleared:  # the peak was on top of what has now been freed
            transient = max(transient - freed - int(self._found.bytes), 0)
        self._has_higher_peak = transient - self._largest_transient > self.level * _NOTICEABLE
        self._largest_transient = max(self._largest_transient, transient)
        self._transient.append((self._transient[-1][0] + 1 if self._transient else 0, transient))
        if self._total:
            self._kept.append((at, self.level - recent - self._projected_bytes))
        else:
            self._first_block = memory.allocations
        self._total.append((at, self.level - self._projected_bytes))
        self._previous_block, self._block = self._block, memory.allocations
        self._steps_to_confirm -= 1
        self._found = find_trend(list(self._kept)) or find_trend(list(self._total))

    def _trend(self) -> Trend | None:
        found = self._found
        return found and found._replace(last=found.last + self._projected_iterations)

    def is_unsettled(self) -> bool:
        """Whether the last step raised the memory or the peak in a way that no trend explains."""
        levels = self._kept, self._total
        has_risen = any(len(each) > 1 and each[-1][1] > each[-2][1] for each in levels)
        return (has_risen or self._has_higher_peak) and self._trend() is None

    def has_large_unexplained_rise(self) -> bool:
        """Whether the last step kept too much for its like to be skipped, whatever the budget."""
        rise = self._total[-1][1] - self._total[-2][1] if len(self._total) > 1 else 0
        return rise > self._memory.usable * _NOTICEABLE and self._trend() is None

    def has_trend(self) -> bool:
        return self._found is not None

    def next_rise_to_see(self, horizon: float, may_follow: bool) -> float | None:
        """A trend is confirmed before it is projected. One that matters is simulated for as long
        as `may_follow`, since a buffer may fill up."""
        if (trend := self._trend()) is None:
            return None
        is_significant = (
            trend.rises_until(horizon) * trend.bytes > self._memory.usable * _NOTICEABLE * 10
        )
        is_followed = may_follow or self._steps_to_confirm > 0
        if trend.times < _MIN_RISES or (
            is_significant and is_followed and not self._memory.has_overflowed
        ):
            return trend.last + trend.every
        return None

    def _rise_of_peak(self, trend: Trend) -> float:
        """A copy of the growing tensor may be rounded. Batches that vary may rise by chance, so any
        larger rise must be exact."""
        widening, is_exact = slope(self._transient, _ROUNDING)
        if widening > 2 * trend.bytes:
            _, is_exact = slope(self._transient)
        return trend.bytes + max(widening, 0) * is_exact

    def _next_peak(self) -> float:
        return self.level + self._largest_transient + self._projected_transient

    def largest_projected_gain(self) -> float:
        """The most that one step can keep, and still be covered by the trend."""
        return 2 * self._found.bytes if self._found else 0

    def iterations_until_full(self) -> float:
        """From the last simulated step to the first rise that the device has no room for."""
        if (trend := self._trend()) is None:
            return math.inf
        room = self._memory.usable - self._next_peak()
        return max(math.floor(room / self._rise_of_peak(trend)) + 1, 0) * trend.every

    def project(self, start: int, end: int) -> Overflow | None:
        """Adds what the iterations between these would gain. Says where the device would fill."""
        trend, memory = self._trend(), self._memory
        if trend is None or not (count := trend.rises_until(end) - trend.rises_until(start)):
            return None
        gained, fitting = int(count * trend.bytes), self.iterations_until_full() - trend.every
        peak = self._next_peak() + count * self._rise_of_peak(trend)
        self._projected_transient += count * (self._rise_of_peak(trend) - trend.bytes)
        had_overflowed = memory.has_overflowed
        # Iterations that ran as far as their first model call may have really kept their share.
        kept = min(max(memory.levels.allocated - self.level, 0), gained)
        memory.project(gained - kept, self._owner(), int(peak))
        self._seen_projected = memory.projected
        self._projected_bytes += gained
        self._projected_iterations += count * trend.every
        self._steps_to_confirm, self.level = _MIN_RISES, self.level + gained
        if had_overflowed or not memory.has_overflowed:
            return None
        return Overflow(start + int(max(fitting, 0)), trend.bytes / trend.every)

    def _owner(self) -> object:
        """Projected memory is freed with a block that the loop has kept, or else at its end."""
        kept = [
            number
            for number, _ in self._memory.blocks_since(self._first_block)
            if number < self._previous_block
        ]
        return kept[len(kept) // 2] if kept else id(self)

    def finish(self) -> bool:
        """Returns whether projected memory ended with the loop, since no block of it was kept."""
        before = self._memory.projected
        self._memory.release_projected(id(self))
        return self._memory.projected < before
