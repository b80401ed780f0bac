"""Makes memprof's third saving fail, or has a signal arrive during it."""

import signal
import sys

from loop import step, torch

from memprof.storage import archive


def time_out(*_):
    raise TimeoutError


def write_badly(*arguments):
    archive.write = write
    if sys.argv[1] == "fault":
        raise ZeroDivisionError
    signal.raise_signal(signal.SIGALRM)
    write(*arguments)


write = archive.write
signal.signal(signal.SIGALRM, time_out)
for index in range(6):
    if index == 2:
        archive.write = write_badly
    try:
        step()
    except TimeoutError:
        print("timed out")
print(torch.autograd._profiler_enabled(), sys.getprofile(), sys.gettrace())
