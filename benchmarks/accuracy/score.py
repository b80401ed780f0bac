"""Score memory categories against the live objects that `truth.py` reads.

    python score.py TOOL [--verbose] [--unlike] [workload ...]

TOOL is one of:

    torch    PyTorch's own export_memory_timeline
    result   memprof.categorize on a plain torch.profiler result
    record   memprof.categorize on memprof.record(); every live byte counts
    chrome   memprof.load on the exported Chrome trace alone

`error` is the share of bytes that are wrong at the probes. The peak usually
falls between probes, so it gets two checks of its own: the share of it that has
no label, and the parameter bytes, which never change in these workloads. A
workload is *right* when these three are at most 1%, 2% and 1%.
"""

from __future__ import annotations

import argparse
import bisect
import json
import multiprocessing
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import truth
from torch.profiler import profile
from unlike import UNLIKE
from workloads import WORKLOADS, Workload

TOOLS = ("torch", "result", "record", "chrome")
TORCH_COLUMNS = [
    "parameter",
    "optimizer_state",
    "input",
    "temporary",
    "activation",
    "gradient",
    "autograd_detail",
    "unknown",
]
Timeline = tuple[list[int], list[dict[str, int]]]  # ns, bytes by label from then on


@dataclass(frozen=True)
class Row:
    name: str
    error: float = 1.0
    unlabelled_at_peak: float = 1.0
    parameter_error_at_peak: float = 1.0
    detail: str = ""

    @property
    def right(self) -> bool:
        return (
            self.error <= 0.01
            and self.unlabelled_at_peak <= 0.02
            and self.parameter_error_at_peak <= 0.01
        )


def _torch_timeline(prof: profile, folder: Path) -> Timeline:
    path = folder / "timeline.json"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        prof.export_memory_timeline(str(path), "cpu")
    times, rows = json.loads(path.read_text())
    labelled = [dict(zip(TORCH_COLUMNS, row[1:], strict=True)) for row in rows]
    return [us * 1000 for us in times], labelled


def _memprof_timeline(tool: str, prof: profile, folder: Path) -> Timeline:
    import memprof

    if tool == "chrome":
        prof.export_chrome_trace(str(folder / "trace.json"))
        table = memprof.load(folder / "trace.json").timeline("cpu")
    else:
        table = memprof.categorize(prof).timeline("cpu")
    return table.index.tolist(), table.rename(columns=str).to_dict("records")


def _kib(sizes: Mapping[str, int]) -> str:
    ranked = Counter(sizes).most_common()
    return ", ".join(f"{k} {n // 1024}" for k, n in ranked if n >= 1024) or "-"


def measure(tool: str, build: Callable[[], Workload]) -> Row:
    torch.set_num_threads(1)
    if tool == "record":
        import memprof

        prof, probes = truth.run(build, memprof.record)
        probes = [replace(p, unseen=dict.fromkeys(p.unseen, 0)) for p in probes]
    else:
        prof, probes = truth.run(build)
    with tempfile.TemporaryDirectory() as folder:
        if tool == "torch":
            times, rows = _torch_timeline(prof, Path(folder))
        else:
            times, rows = _memprof_timeline(tool, prof, Path(folder))

    score = truth.score(probes, lambda ns: rows[max(0, bisect.bisect(times, ns) - 1)])
    peak = Counter(max(rows, key=lambda row: sum(row.values())))
    per_probe = zip(probes, score.missing, score.excess, strict=True)
    weights = probes[0].bytes["parameter"]
    least = weights - probes[0].unseen["parameter"]
    most = weights + probes[0].bytes["shadow"]
    return Row(
        build.__name__,
        score.error,
        (peak["unknown"] + peak["untraced"]) / peak.total(),
        max(least - peak["parameter"], peak["parameter"] - most, 0) / weights,
        "\n".join(
            f"  {probe.name} (KiB): {_kib(probe.bytes)}\n"
            f"    missing: {_kib(missing)}; excess: {_kib(excess)}"
            for probe, missing, excess in per_probe
        ),
    )


def measure_all(tool: str, builds: list[Callable[[], Workload]]) -> Iterator[Row]:
    """One process per workload: the CPU allocator remembers earlier profiles."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "truth"])
    with context.Pool(1, maxtasksperchild=1) as pool:
        for build in builds:
            try:
                yield pool.apply(measure, (tool, build))
            except Exception as error:
                yield Row(build.__name__, detail=f"  crashed: {error!r:.200}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tool", choices=TOOLS)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--unlike", action="store_true", help="the ten further workloads")
    parser.add_argument("--verbose", action="store_true", help="show every probe")
    args = parser.parse_intermixed_args()
    print("| workload | error | unlabelled at peak | parameters off at peak |")
    print("|---|---|---|---|")
    rows = []
    names = args.names or (UNLIKE if args.unlike else WORKLOADS)
    for row in measure_all(args.tool, [(WORKLOADS | UNLIKE)[name] for name in names]):
        rows.append(row)
        shares = (row.error, row.unlabelled_at_peak, row.parameter_error_at_peak)
        print(f"| {row.name} | {' | '.join(f'{x:.1%}' for x in shares)} |", flush=True)
        if args.verbose or row.detail.startswith("  crashed"):
            print(row.detail)
    right, near = sum(r.right for r in rows), sum(r.error <= 0.05 for r in rows)
    print(f"\nof {len(rows)} workloads: {right} right, {near} with error at most 5%")


if __name__ == "__main__":
    main()
