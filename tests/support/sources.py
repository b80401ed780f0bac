"""One piece of work, as each kind of source would show it."""

import torch

import memprof
from benchmarks.accuracy.snapshots import as_snapshot
from tests.support import made
from tests.support.runs import FLAGS


def seen_through(source, work, folder):
    flags = {"bare": {"with_stack": False}, "sizes": {"with_stack": False, "record_shapes": False}}
    is_counted = source in ("record", "snapshot")
    recorder = (
        memprof.record() if is_counted else torch.profiler.profile(**FLAGS | flags.get(source, {}))
    )
    with recorder as recording:
        work()
    if not is_counted and source != "profiler":
        recording.export_chrome_trace(str(folder / "trace.json"))
        return memprof.load(folder / "trace.json")
    profile = memprof.categorize(recording)
    if source == "snapshot":
        return made.load(
            folder, as_snapshot(profile, until=profile.oom() and profile.oom().time_ns)
        )
    return profile
