"""A scratch folder that is removed however the process ends."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import NoReturn

from memprof.errors import FileError

# It owns the folder, and removes it when every holder of the pipe has closed it or died.
_CLEANER = """import os, sys, tempfile
with tempfile.TemporaryDirectory(prefix="memprof-", dir=sys.argv[1]) as folder:
    os.write(1, os.fsencode(os.path.realpath(folder)))
    os.close(1)
    sys.stdin.buffer.read()
"""


@contextmanager
def scratch_folder() -> Iterator[tuple[str, int]]:
    """Gives the folder, and a descriptor that keeps it for a child process that inherits it.

    A separate process removes it, so that it also goes after SIGKILL. Other signals unwind the
    caller's stack, and the folder is gone by the time that the caller exits."""
    parent = tempfile.gettempdir()
    command = [sys.executable, "-I", "-S", "-c", _CLEANER, parent]
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for each in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
                if signal.getsignal(each) is signal.SIG_DFL:
                    stack.callback(signal.signal, each, signal.signal(each, _exit))
        cleaner = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        stack.callback(cleaner.wait)
        assert cleaner.stdin and cleaner.stdout
        with cleaner.stdin, cleaner.stdout:
            if not (folder := os.fsdecode(cleaner.stdout.read())):
                raise FileError(f"{parent}: no scratch folder can be made there. Set TMPDIR.")
            yield folder, cleaner.stdin.fileno()


def _exit(number: int, _: FrameType | None) -> NoReturn:
    raise SystemExit(128 + number)
