"""Takes 20 MiB for a moment, or ends early, in the way that its argument names."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from loop import step, torch

way = sys.argv[1]
table = torch.from_numpy(np.zeros(10 << 20, np.uint8))


def spike(when):
    if way == when:
        torch.ones(5 << 20)


def main():
    with ThreadPoolExecutor(1) as pool:
        for index in range(3 if way == "short" else 12):
            if (way, index) == ("exit 0", 3):
                sys.exit(0)
            if (way, index) == ("exit 1", 9):
                sys.exit("the loss is NaN")
            if (way, index) == ("interrupt", 9):
                raise KeyboardInterrupt
            if index == 3:
                pool.submit(spike, "thread").result()
            if index == 9:
                spike("unrecorded step")
            step()
    spike("after")
    return 0


sys.exit(main())
