"""Ending a window between passes, where the script may do anything for any time.

The tracer stores every Python call. So lines are counted while it runs outside a pass, which
gives the same limit on any machine, and a safe point at each line.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any

from memprof.recording.safety import is_safe_point
from memprof.recording.uncompiled import in_compiled_region, uncompiled

MOST_LINES = 50_000
_RETRY_LINES = 1000
_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep
_POOLS = (threading.__file__, ThreadPoolExecutor.submit.__code__.co_filename)
# After these, it may be another thread that runs the model.
_HANDOVERS = tuple(
    each.__code__
    for each in (threading.Thread.start, threading.Thread.join, ThreadPoolExecutor.submit)
)


@uncompiled
def is_debugged() -> bool:
    """Whether a debugger or a coverage tool has this thread's trace function."""
    current = sys.gettrace()
    return current is not None and type(getattr(current, "__self__", None)) is not TracerBudget


class TracerBudget:
    """Calls `pull` on its own thread at a safe point, with whether other threads are the cause."""

    def __init__(self, is_displaced: Callable[[], bool], pull: Callable[[bool], None]) -> None:
        self._is_displaced, self._pull = is_displaced, pull
        self._left = MOST_LINES
        self._exit: int | None = None  # the id() of the frame to which this thread's task returns
        self._is_tied = self._hands_over = False

    def tie(self) -> None:
        if is_debugged():
            return
        self._left, self._exit, self._is_tied = MOST_LINES, None, True
        for frame in _stack():
            frame.f_trace = self._trace
            if self._exit is None and (frame.f_code.co_filename in _POOLS or not frame.f_back):
                self._exit = id(frame)
        sys.settrace(self._trace)

    def untie(self) -> None:
        was_tied, self._is_tied = self._is_tied, False
        if was_tied and not is_debugged():
            sys.settrace(None)
            for frame in _stack():
                frame.f_trace = None

    @uncompiled
    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        if not self._is_tied or frame.f_code.co_filename.startswith(_OWN):
            return None
        self._left -= 1
        if event == "call" and frame.f_code in _HANDOVERS:
            self._left, self._hands_over = -1, True
        if in_compiled_region():
            return self._trace
        is_leaving = id(frame) == self._exit and (event == "return" or frame.f_back is not None)
        if self._left < 0 or is_leaving or self._is_displaced():
            if is_safe_point(frame):
                self._pull(self._hands_over)
                return None
            if self._left < 0 and not self._is_displaced():
                sys.setprofile(None)  # the tracer alone can be dropped anywhere
            self._left = _RETRY_LINES
        return self._trace


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if not frame.f_code.co_filename.startswith(_OWN):
            yield frame
        frame = frame.f_back
