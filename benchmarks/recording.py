"""The cost of `record()` over the plain profiler: three steps of a 12-layer transformer.

python -m benchmarks.recording
"""

from statistics import median

import memprof
from benchmarks import common


def main():
    for width, batch in ((64, (2, 32)), (256, (4, 128))):
        step = common.gpt2_step(12, width, batch)

        def timed(recorder, step=step):
            def work():
                with recorder() as prof:
                    for _ in range(3):
                        step()
                return prof

            return common.seconds(work, 1)

        pairs = [(timed(common.plain_profiler), timed(memprof.record)) for _ in range(7)]
        plain, recorded = map(median, zip(*pairs, strict=True))
        print(f"width {width}: {recorded:.2f} s against {plain:.2f} s, {recorded / plain:.2f}x")


if __name__ == "__main__":
    main()
