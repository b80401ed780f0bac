"""How the time of `suggest` grows with the layers.

python -m benchmarks.what_if.search
"""

import memprof
from benchmarks.common import gpt2_step, isolated, seconds


def timed(layers):
    """Returns the seconds of `categorize`, of `suggest`, and of `suggest` with a budget that needs
    about half of the layers checkpointed."""
    step = gpt2_step(layers, batch=(8, 64))
    with memprof.record() as recording:
        step()
        step()
    labelling = seconds(lambda: memprof.categorize(recording), 1)
    profile = memprof.categorize(recording)
    budget = (profile.peak().bytes + profile.what_if("transformer.h.*").peak().bytes) // 2
    return labelling, seconds(profile.suggest), seconds(lambda: profile.suggest(budget))


def main():
    few, many = isolated(timed, 8), isolated(timed, 80)
    for name, short, long in zip(
        ("categorize", "suggest", "with a budget"), few, many, strict=True
    ):
        print(f"{name}: {short:.2f} s for 8 layers, {long:.2f} s for 80: {long / short:.1f}x")


if __name__ == "__main__":
    main()
