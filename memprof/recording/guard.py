"""Shields the script from memprof's errors, and memprof from the script's signal handlers."""

import signal
import threading
import traceback
from functools import partial
from types import FrameType
from typing import Any


class DeferredSignals:
    """Defers the script's signal handlers during slow work.

    A library that memprof calls could swallow what a handler raises. TimeoutError, for example, is
    an OSError.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._pending: list[int] = []

    def defer(self) -> None:
        if self._handlers or threading.current_thread() is not threading.main_thread():
            return
        for number in signal.valid_signals():
            handler = signal.getsignal(number)
            if callable(handler) and handler is not signal.default_int_handler:
                self._handlers[number] = signal.signal(number, self._enqueue)

    def deliver(self, frame: FrameType) -> None:
        if not self._handlers or threading.current_thread() is not threading.main_thread():
            return
        handlers, self._handlers = self._handlers, {}
        for number, handler in handlers.items():
            signal.signal(number, handler)
        pending, self._pending = self._pending, []
        _call_each([(handlers[number], number) for number in dict.fromkeys(pending)], frame)

    def _enqueue(self, number: int, _: object) -> None:
        self._pending.append(number)


def _call_each(calls: list[tuple[Any, int]], frame: FrameType) -> None:
    """Calls every handler, even if an earlier handler raises."""
    if calls:
        try:
            calls[0][0](calls[0][1], frame)
        finally:
            _call_each(calls[1:], frame)


def belongs_to_script(error: BaseException) -> bool:
    """Whether the error must reach the script: an exit, an interrupt, or an exception from one of
    its signal handlers, which can run in the middle of memprof's code."""
    if not isinstance(error, Exception):
        return True
    handlers = {_code(signal.getsignal(number)) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def _code(handler: Any) -> object:
    while isinstance(handler, partial):
        handler = handler.func
    called = handler if hasattr(handler, "__code__") else type(handler).__call__
    return getattr(called, "__code__", None)


def describe_error(error: BaseException) -> str:
    where = traceback.extract_tb(error.__traceback__)[-1]
    text = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {text}, in {where.name} at line {where.lineno}"
