"""Keeping memprof's own faults out of the script."""

import signal
import traceback
from functools import partial
from typing import Any


def is_scripts_own(error: BaseException) -> bool:
    """A signal handler runs in whatever code is running, and its exception is for the script."""
    if not isinstance(error, Exception):
        return True
    handlers = {_code(signal.getsignal(number)) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def _code(handler: Any) -> object:
    while isinstance(handler, partial):
        handler = handler.func
    called = handler if hasattr(handler, "__code__") else type(handler).__call__
    return getattr(called, "__code__", None)


def one_line(error: BaseException) -> str:
    where = traceback.extract_tb(error.__traceback__)[-1]
    text = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {text}, in {where.name} at line {where.lineno}"
