"""One run of a `for` or `while` statement of the script."""

import itertools
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FrameType
from typing import TYPE_CHECKING, Any

from memprof.simulation.skipping import hooks
from memprof.simulation.skipping.skipper import Skipper

if TYPE_CHECKING:
    from memprof.simulation.skipping.job import Job

_MAX_SETTINGS = 20
_NOTHING = object()


class Loop:
    """Most loops run no model, and for them this only counts."""

    def __init__(self, job: "Job", site: int) -> None:
        self._job, self._site = job, site
        self.iteration = -1  # the one in progress; as many have ended
        self.length: int | None = None
        self.iterator: Iterator[Any] | None = None  # None for a `while` loop
        self.numbers: range | None = None  # if that is what it iterates over
        self._kind: type = range  # of what it iterates over
        self._has_integers = True
        self.skipper: Skipper | None = None
        self.is_in_checked_iteration = False  # of an outer loop, which ends when this one does

    def __enter__(self) -> None:
        hooks.thread.loops.append(self)

    def __exit__(self, error: type | None, *_: object) -> None:
        hooks.thread.loops.pop()
        if self.skipper:
            self.skipper.finish()
        self.iterator = self.skipper = None
        if self.is_in_checked_iteration and error is None:
            raise hooks.SkipIteration

    def iterate(self, iterable: Iterable[Any]) -> "Loop":
        self.iterator, self._kind = iter(iterable), type(iterable)
        self.numbers = iterable if type(iterable) is range else None
        if type(iterable) in (range, list, tuple) or type(iterable).__name__.startswith("tqdm"):
            with suppress(TypeError, AttributeError, OverflowError):
                self.length = len(iterable)  # type: ignore[arg-type]
        return self

    def __iter__(self) -> "Loop":
        return self

    def __next__(self) -> Any:
        if not self.begin_iteration(sys._getframe(1)):
            raise StopIteration
        item = next(self.iterator)  # type: ignore[arg-type]
        self._has_integers = type(item) is int
        return item

    def begin_iteration(self, frame: FrameType) -> bool:
        """Returns False if the loop is to end here."""
        self.iteration += 1
        return self.skipper is None or self.skipper.between_iterations(frame)

    def working(self) -> Skipper:
        """Called when a model, a backward pass or an optimizer runs in this loop."""
        self.skipper = self.skipper or Skipper(self._job, self, self._site)
        return self.skipper

    def may_try_settings(self, trains_in_each: bool) -> bool:
        """Whether its items may be folds, learning rates or numbers of beams, and not data."""
        if self._kind in (list, tuple):
            return trains_in_each or (self.length or 0) <= _MAX_SETTINGS
        return trains_in_each and not self._has_integers

    @property
    def has_no_last_item(self) -> bool:
        return self.iterator is None or self._kind in (itertools.count, itertools.cycle)

    def drop_items(self, count: int, deadline: float) -> int | None:
        """Returns how many were dropped, which is fewer if the last one has come and is kept.
        Returns None if the time ran out."""
        if self.numbers is not None:
            self.iterator = iter(self.numbers[self.iteration + count :])
        if self.numbers is not None or self.iterator is None:
            return count
        dropped, item = -1, _NOTHING
        for item in itertools.islice(self.iterator, count + 1):  # noqa: B007
            dropped += 1
            if time.monotonic() > deadline:
                return None
        if item is not _NOTHING:
            self.iterator = _Prefixed(item, self.iterator)
        if dropped < count:
            self.length = self.iteration + dropped + 1
        return max(dropped, 0)


class _Prefixed:
    """Gives `first`, without keeping it, and then the rest."""

    def __init__(self, first: Any, rest: Iterator[Any]) -> None:
        self._first = [first]
        self._rest: Iterator[Any] = rest._rest if isinstance(rest, _Prefixed) else rest

    def __iter__(self) -> "_Prefixed":
        return self

    def __next__(self) -> Any:
        return self._first.pop() if self._first else next(self._rest)
