"""Ending a recording that no optimizer step ends."""

import _thread
import signal
import threading
import time
from collections.abc import Callable

PYTHON_SECONDS = 2.0  # of pure Python, in which the tracer records millions of calls
_NAP = 0.02
# Any signal that scripts leave alone will do: it only gets a handler run on the main thread.
_SIGNAL = getattr(signal, "SIGURG", signal.SIGABRT)


class Watchdog:
    """Calls `expire` on the main thread, again and again, from the limit until `rest()`."""

    def __init__(self, seconds: float, expire: Callable[[], None]) -> None:
        self._seconds = seconds
        self._resting = threading.Event()
        self._resting.set()
        signal.signal(_SIGNAL, lambda *_: None if self._resting.is_set() else expire())

    def watch(self) -> None:
        self._resting = threading.Event()
        threading.Thread(target=self._watch, args=(self._resting,), daemon=True).start()

    def rest(self) -> None:
        self._resting.set()

    def _watch(self, resting: threading.Event) -> None:
        started = woke = time.monotonic()
        in_python = 0.0
        while not resting.wait(_NAP):
            slept, woke = time.monotonic() - woke, time.monotonic()
            # Operators release the GIL. Waking late means that Python code held it.
            in_python += _NAP if slept > _NAP + 0.004 else 0
            if woke - started > self._seconds or in_python > PYTHON_SECONDS:
                _thread.interrupt_main(_SIGNAL)
