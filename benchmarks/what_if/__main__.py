"""Predicted peaks, against making each change for real. Every suggestion is pasted and run.

python -m benchmarks.what_if [cpu] [gpu] [model ...]
"""

import sys
from collections import defaultdict

from benchmarks.common import isolated
from benchmarks.what_if.models import CASES
from benchmarks.what_if.trials import SCALES, errors


def main():
    names = [each for each in sys.argv[1:] if each in CASES] or list(CASES)
    for place in [each for each in SCALES if each in sys.argv] or SCALES:
        lines, reserved_errors = [], []
        for name in names:
            worst = defaultdict(float)
            for column, change, error, reserved in isolated(errors, name, place):
                print(
                    f"{place} {name} {change}: {error:+.2%}", f"{reserved:+.1%}" if reserved else ""
                )
                worst[column] = max(worst[column], error, key=abs)
                reserved_errors += [] if reserved is None else [abs(reserved)]
            lines.append([name, *(f"{error:+.1%}" for error in worst.values())])
        for line in ([place, *worst], ["---"] * (len(worst) + 1), *lines):
            print(f"| {' | '.join(line)} |", flush=True)
        if ordered := sorted(reserved_errors):
            median, ninth = (ordered[len(ordered) * n // 10] for n in (5, 9))
            print(f"Reserved: median {median:.1%}, 9 in 10 {ninth:.1%}, worst {ordered[-1]:.1%}")


if __name__ == "__main__":
    main()
