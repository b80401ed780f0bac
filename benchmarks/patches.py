"""Applies each patch of `memprof suggest --patch`, and checks its results and its predicted peak.

    python -m benchmarks.patches [NAME ...]

The true peak is the sum of the allocator's events in PyTorch's own profiler, over the whole patched
script. The results are each loss, the sum of each module's output, and what the script prints.
"""

import contextlib
import gc
import io
import itertools
import math
import random
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

PROGRAMS = Path(__file__).parents[1] / "tests" / "programs"
SCRIPTS = sorted([*PROGRAMS.glob("causes/*.py"), *PROGRAMS.glob("patches/*.py")])
PEAK_TOLERANCE = 0.02
ROUNDING = {
    "rel_tol": 1e-3,
    "abs_tol": 1e-5,
}  # allowed only where the patch says that rounding differs


class Outcome(NamedTuple):
    predicted: int
    peak: int
    results: str  # "same", "same but for rounding" or "DIFFERENT"
    is_bound: bool  # the patch says "or less"

    @property
    def error(self):
        return self.predicted / self.peak - 1

    @property
    def holds(self):
        return abs(self.error) <= PEAK_TOLERANCE and self.results != "DIFFERENT"


def run_script(path):
    """Runs a script from fixed seeds, and returns what it printed."""
    torch.manual_seed(0)
    random.seed(0)
    with mock.patch("sys.argv", [str(path)]), contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(path), run_name="__main__")
    return printed.getvalue()


def results_of(path):
    losses, outputs, backward = [], [], torch.Tensor.backward

    def logged_backward(loss, *arguments, **options):
        losses.append(loss.item())
        backward(loss, *arguments, **options)

    def log_output(_module, _inputs, output):
        if isinstance(output, torch.Tensor):
            outputs.append(output.detach().double().abs().sum().item())

    hook = torch.nn.modules.module.register_module_forward_hook(log_output)
    with hook, mock.patch.object(torch.Tensor, "backward", logged_backward):
        printed = run_script(path)
    assert outputs, f"{path} computed nothing to compare"
    return losses + outputs, printed


def true_peak(path):
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profiler:
        run_script(path)
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda each: each.start_ns())
    return max(itertools.accumulate(each.nbytes() for each in events))


def apply_and_measure(path, patch):
    """Patches the script in its folder with `git apply`, and runs it before and after."""
    before, printed = results_of(path)
    subprocess.run(["git", "apply"], input=patch, cwd=path.parent, check=True, capture_output=True)
    after, printed_after = results_of(path)
    results = "same" if (before, printed) == (after, printed_after) else "DIFFERENT"
    if results != "same" and b"rounding differs" in patch and len(before) == len(after):
        pairs = zip(before, after, strict=True)
        if all(math.isclose(*pair, **ROUNDING) for pair in pairs):
            results = "same but for rounding"
    stated = re.search(rb"\((\d+) bytes\)( or less)?", patch)
    return Outcome(int(stated[1]), true_peak(path), results, bool(stated[2]))


def check(script, folder):
    """Records a copy of the script with the command. Returns None if there is no patch."""
    path = Path(shutil.copy(script, folder))
    command = ["simulate", "--gpu", "L4"] if "cuda" in path.read_text() else ["run"]
    for arguments in (
        [*command, "-o", "run.memprof", path.name],
        ["suggest", "--patch", "run.memprof"],
    ):
        memprof = [sys.executable, "-m", "memprof", *arguments]
        patch = subprocess.run(memprof, cwd=folder, check=True, capture_output=True).stdout
    return apply_and_measure(path, patch) if patch else None


def main(names):
    print("| Script | Predicted, MiB | Measured, MiB | Error | Results |\n|---|---|---|---|---|")
    outcomes = []
    for script in (each for each in SCRIPTS if not names or each.stem in names):
        with tempfile.TemporaryDirectory() as folder:
            found = check(script, folder)
        if found is None:
            print(f"| {script.stem} | no patch | | | |", flush=True)
            continue
        outcomes.append(found)
        sizes = f"{found.predicted / 2**20:.2f} | {found.peak / 2**20:.2f}"
        print(f"| {script.stem} | {sizes} | {found.error:+.2%} | {found.results} |", flush=True)
    print(f"\n{sum(each.holds for each in outcomes)} of {len(outcomes)} patches hold.")
    return not all(each.holds for each in outcomes)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
