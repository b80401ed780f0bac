"""Works on other threads, in the way that its argument names."""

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
elif sys.argv[1] == "profiler":
    go, done = threading.Event(), threading.Event()

    def profile():
        go.wait()
        with torch.profiler.profile() as prof:
            torch.ones(3) + 1
        print(sum(event.name == "aten::add" for event in prof.events()))
        done.set()

    threading.Thread(target=profile).start()
    step()
    go.set()
    done.wait()
    for _ in range(6):
        step()
else:
    ready = threading.Event()
    threading.Thread(
        target=lambda: (step(4096), ready.set(), threading.Event().wait()), daemon=True
    ).start()
    ready.wait()
    print(step())
