"""Looks at its process, handles its own signals, redirects its streams, and fails."""

import atexit
import os
import signal
import sys
import traceback
import warnings

print("torch" in sys.modules, sys.argv[1:], __name__, sorted(globals()), __file__, sys.path[0])
print([signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGURG, signal.SIGALRM)])
os.environ["OMP_NUM_THREADS"] = "1"

from loop import model, step, torch  # noqa: E402


def hook(*details):
    print("own hook", "".join(traceback.format_exception(*details)), file=sys.stderr)


sys.excepthook = hook
signal.signal(signal.SIGUSR1, lambda *_: print("handled", step()))
atexit.register(print, "at exit", file=sys.stderr)
for index in range(7):
    warnings.warn("shown once", stacklevel=1)
    print(step())
    __import__(["doctest", "mailbox", "optparse", "plistlib", "sched", "wave", "csv"][index])
    if index == 2:
        os.kill(os.getpid(), signal.SIGUSR1)
        try:
            model(torch.ones(3))
        except RuntimeError:
            traceback.print_exc()
sys.stdout.flush()
os.dup2(os.open("script.log", os.O_CREAT | os.O_WRONLY), 1)
sys.stdout = open("script.log", "w")  # noqa: SIM115
print("logged")
model(torch.ones(5))
