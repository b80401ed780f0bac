"""The share of each file's peak that is `untraced` or `unknown`. Give it the files."""

import sys
import warnings
from pathlib import Path

import memprof
from memprof.units import format_size

warnings.simplefilter("ignore")
for path in map(Path, sys.argv[1:]):
    try:
        peak = memprof.load(path).peak()
    except memprof.MemprofError:
        print(f"| {path.name} | refused | |")
        continue
    unlabelled = peak.by("category").filter(["untraced", "unknown"]).sum()
    print(f"| {path.name} | {format_size(peak.bytes)} | {unlabelled / peak.bytes:.1%} |")
