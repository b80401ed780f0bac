"""Measures the share of a model's preexisting weights that memprof finds with the least evidence.

Each model runs on the CPU, and is warmed up before the recording starts. The ground truth is the
size of its parameters.
"""

import gc
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import memprof
from benchmarks.accuracy.snapshots import as_snapshot
from benchmarks.what_if.models import CASES

LOOPS = ("infer", "train", "accumulate", "accumulate and step", "compiled", "frozen")
# The others of CASES take minutes to compile.
MODELS = [name for name in CASES if name not in ("mamba", "deberta", "wav2vec2", "llava")]


def loop(case, kind, scale=3):
    """Returns a step function that has run once, and the bytes of the model's weights."""
    torch.manual_seed(0)
    model, batch = case.build(scale).train(kind != "infer"), case.batch(2, scale)
    weights = list(model.parameters())
    for weight in weights[: 2 * len(weights) // 3] if kind == "frozen" else ():
        weight.requires_grad = False
    optimizer = torch.optim.AdamW(weights, foreach=True)
    run = torch.compile(model, backend="aot_eager") if kind == "compiled" else model

    def step():
        with torch.set_grad_enabled(kind != "infer"), torch.autocast("cpu", enabled=case.autocast):
            loss = run(**batch).loss
        if kind != "infer":
            loss.backward()
        if kind in ("train", "accumulate and step", "frozen"):
            optimizer.step()
            optimizer.zero_grad(set_to_none=kind != "accumulate and step")

    step()
    return step, sum(weight.nbytes for weight in weights)


def found_in(step, folder):
    """Returns the parameter bytes found in a snapshot, and in a Chrome trace without stacks."""
    with memprof.record() as recording:
        step(), step()
    (folder / "snapshot").write_bytes(as_snapshot(memprof.categorize(recording)))
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as prof:
        step(), step()
    prof.export_chrome_trace(str(folder / "chrome"))
    peaks = (memprof.load(folder / name).peak() for name in ("snapshot", "chrome"))
    return [int(peak.by("category").get("parameter", 0)) for peak in peaks]


def main(names):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(f"{'snapshot / Chrome':18}", *(f"{kind[-13:]:>13}" for kind in LOOPS))
    for name in names or MODELS:
        cells = []
        for kind in LOOPS:
            torch.compiler.reset()
            gc.unfreeze()
            gc.collect()
            gc.freeze()  # hides what earlier models left from the recording
            step, truth = loop(CASES[name], kind)
            with tempfile.TemporaryDirectory() as folder:
                cells.append(" / ".join(f"{n / truth:4.0%}" for n in found_in(step, Path(folder))))
            del step
        print(f"{name:18}", *(f"{cell:>13}" for cell in cells), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
