"""Trains, and then does what its argument names."""

import os
import sys
import time

from loop import model, step, torch

what, kept = sys.argv[1], []
for index in range(30):
    step(4096 if (what, index) == ("longer", 20) else 64)
    if (what, index) == ("killed", 3):
        os.kill(os.getpid(), 9)
    if (what, index) == ("terminated", 3):
        try:
            os.kill(os.getpid(), 15)
            time.sleep(100)
        except BaseException:
            print("swallowed")
    if (what, index) == ("interrupted", 3):
        raise KeyboardInterrupt
    if (what, index) == ("failure", 25):
        hidden = torch.relu(torch.ones(512, 256) @ model[0].weight)
        torch.empty(1 << 50, dtype=torch.uint8)  # too much
    if what == "rare leak" and index % 5 == 4 and index > 10:
        kept.append(torch.ones(1 << 20))
    if what == "longer test" and index % 10 == 1:
        with torch.no_grad():
            torch.cat([model(torch.ones(1024, 256)) for _ in range(50 if index > 20 else 2)])
if what == "evaluation":
    with torch.inference_mode():
        predictions = torch.cat([model(torch.ones(1024, 256)) for _ in range(50)])
