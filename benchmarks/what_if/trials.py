"""The changes that are tried on each model, and the errors of their predictions."""

import torch

from benchmarks.what_if.models import CASES
from benchmarks.what_if.runs import RANKS, Run, measure

SCALES = {"cpu": 1, "gpu": 6}


def trials(case):
    """Yields the column of the results table, the run to record, and the arguments of `what_if`."""
    layers, usual, small = case.layers, Run(4), Run(1)
    yield "batch", usual, {"batch_scale": 4}
    yield "batch", Run(6), {"batch_scale": 0.5}
    yield "from one", small, {"batch_scale": 8}
    yield "checkpoint", usual, {"checkpoint": layers}
    yield "checkpoint", usual, {"checkpoint": tuple(each[:-1] + "[02]" for each in layers)}
    yield "accumulate", usual, {"batch_scale": 0.5, "accumulate": 2}
    yield "optimizer", small, {"fused_optimizer": True}
    for optimizer in ("sgd", "sgd_momentum", "adafactor"):
        yield "optimizer", small, {"optimizer": optimizer}
    yield "optimizer", Run(1, recorded_optimizer="sgd"), {"optimizer": "adam"}
    yield "no_grad", Run(4, trains=False), {"no_grad": True}
    yield "no_grad", Run(4, trains=False), {"no_grad": True, "batch_scale": 3}
    together = {"checkpoint": layers, "batch_scale": 2, "accumulate": 3}
    yield "together", usual, {**together, "optimizer": "adafactor"}
    yield "shard", small, {"shard": RANKS}
    yield "shard", usual, {"shard": RANKS}
    yield "shard", usual, {**together, "shard": RANKS, "fused_optimizer": True}


def device_for(place):
    from tests.support.gpu import device

    torch.set_num_threads(1)
    return device() if place == "gpu" else None


def errors(name, place):
    """Returns for each trial its column, its change, and the relative errors of the peak and of the
    reserved memory."""
    case, gpu, scale = CASES[name], device_for(place), SCALES[place]
    profiles, found = {}, []

    def compare(column, change, peak, reserved, run):
        real = measure(case, run, gpu, scale, wants_profile=False)
        found.append((column, change, peak / real.peak - 1, gpu and reserved / real.reserved - 1))

    for column, run, change in trials(case):
        if run not in profiles:
            profiles[run] = measure(case, run, gpu, scale).profile
        predicted = profiles[run].what_if(**change)
        reserved = gpu and predicted.fragmentation().timeline["reserved"].max()
        compare(column, change, predicted.peak().bytes, reserved, run.changed(**change))
    for run in (Run(4), Run(4, trains=False)):
        for row in _suggestions(profiles[run], gpu):
            loop = {"batch_scale": row["batch_scale"], "accumulate": row["accumulate"]}
            pasted = run.changed(**loop, code=row["code"])
            compare("pasted", row["change"], row["peak_bytes"], row.get("reserved_bytes"), pasted)
    return found


def _suggestions(profile, gpu):
    """Returns every suggestion with code, and the plan for a budget. Fixes to the script's own
    lines are left out: tests/analyses/findings/test_causes.py checks those."""
    rows = profile.suggest().to_dict("records")
    budget = profile.peak().bytes * 3 // 4 + (gpu.gpu.context(1) if gpu else 0)
    rows += profile.suggest(budget).head(1).to_dict("records")
    return [row for row in rows if "In your script" not in row["code"]]
