"""Tries the model on the main thread, and trains it on another."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from loop import model, step, torch

if sys.argv[1] == "thread":
    model(torch.ones(256))
    thread = threading.Thread(target=lambda: print([step(4096) for _ in range(7)]))
    thread.start()  # and the main thread ends first
elif sys.argv[1] == "pool":
    with ThreadPoolExecutor(2) as pool:
        print([pool.submit(step, 4096).result() for _ in range(7)])
else:
    ready = threading.Event()
    threading.Thread(
        target=lambda: (step(4096), ready.set(), threading.Event().wait()), daemon=True
    ).start()
    ready.wait()
    print(step())
