"""What rewritten code calls. A hook that is given a value returns it, and keeps no tensor.

A function of the script's may be pickled and run in another process, so the hooks also work where
no job is being simulated.
"""

import sys
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from memprof.simulation.skipping import conditions, counters
from memprof.simulation.skipping.conditions import NUMBERS, Test

if TYPE_CHECKING:
    from memprof.simulation.skipping.job import Job
    from memprof.simulation.skipping.loop import Loop

_Value = TypeVar("_Value")
_MAX_MEMBERS = 1000


class SkipIteration(BaseException):
    """Ends an iteration at its first model call, once its batch is known to be no larger."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.loops: list[Loop] = []  # those that are running, outermost first


thread = _Thread()
job: "Job | None" = None
_left_operands: dict[int, float | None] = {}


def loop(site: int) -> AbstractContextManager[object]:
    return job.new_loop(site) if job else nullcontext()


def items(iterable: Iterable[_Value]) -> Iterable[_Value]:
    return thread.loops[-1].iterate(iterable) if job else iterable


def next_iteration() -> bool:
    """Returns False to end a `while` loop."""
    return thread.loops[-1].begin_iteration(sys._getframe(1)) if job else True


def caught(site: int) -> None:
    error = sys.exception()
    if isinstance(error, SkipIteration):
        raise error
    if job and error:
        job.note_caught(site, error)


def left(site: int, value: _Value) -> _Value:
    _left_operands[site] = value if type(value) in NUMBERS else None  # type: ignore[assignment]
    return value


def right(site: int, value: Any) -> Any:
    if type(value) in NUMBERS:
        _observe(site, Test.COMPARISON, value)
    return value


def divisor(site: int, value: Any) -> Any:
    if type(value) in NUMBERS and value > 0:
        _observe(site, Test.MODULO, value)
    return value


def members(site: int, values: Any) -> Any:
    """For `step in milestones`. What counts is the next of them."""
    number = _left_operands.get(site)
    is_plain = type(values) in (list, tuple, set, frozenset, dict, range)
    if number is not None and is_plain and len(values) <= _MAX_MEMBERS:
        later = [each for each in values if type(each) in NUMBERS and each >= number]
        _observe(site, Test.MEMBERSHIP, min(later, default=number - 1))
    return values


def _observe(site: int, test: Test, value: float) -> None:
    """A helper such as `every(step, 100)` is one condition for each place that calls it."""
    if (number := _left_operands.get(site)) is not None and thread.loops:
        caller = sys._getframe(2).f_back
        conditions.observe(site, caller.f_lasti if caller else 0, test, number, value)


def owner(value: _Value, attribute: str) -> _Value:
    if thread.loops:
        counters.watch_attribute(value, attribute)
    return value


def global_variable(name: str) -> None:
    if module := sys.modules.get(sys._getframe(1).f_globals.get("__name__", "")):
        owner(module, name)


def clock(value: Any) -> Any:
    return value + job.clock.offset() if job and type(value) is float else value
