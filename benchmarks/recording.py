"""The cost of `record()` over the plain profiler: three steps of a 12-layer transformer.

python -m benchmarks.recording
"""

from statistics import median

import torch

import memprof
from benchmarks import common


def compare(title, step, repeats=7):
    def timed(recorder):
        def work():
            with recorder() as prof:
                for _ in range(3):
                    step()
            return prof

        return common.seconds(work, 1)

    pairs = [(timed(common.plain_profiler), timed(memprof.record)) for _ in range(repeats)]
    plain, recorded = map(median, zip(*pairs, strict=True))
    print(f"{title}: {recorded:.2f} s against {plain:.2f} s, {recorded / plain:.2f}x")


def main():
    for width, batch in ((64, (2, 32)), (256, (4, 128))):
        compare(f"width {width}", common.gpt2_step(12, width, batch))
    step, heap = common.gpt2_step(12), [[number] for number in range(5_000_000)]
    compare("width 64, beside five million objects", step, 3)
    heap[len(heap) // 2].append(torch.ones(1 << 20))  # so that the search goes to its limit
    compare("the same, with a tensor lost among them", step, 3)


if __name__ == "__main__":
    main()
