"""Converts a recording to the snapshot that CUDA's allocator would write for the same run."""

import pickle
from operator import itemgetter

import pandas as pd


def as_snapshot(profile, has_history=True, until=None):
    """Returns the pickled snapshot. Blocks from backward or from before the recording have no
    Python stack. If `until` is a time, a request fails then, and the snapshot ends there."""
    rows = profile.allocations
    rows = rows[(rows["device"] == profile.devices[0]) & (rows["bytes"] > 0)]
    history, blocks = [], []
    for number, row in zip(rows.index, rows.itertuples(), strict=True):
        start, end = (None if pd.isna(time) else time for time in (row.start_ns, row.end_ns))
        if until is not None and start is not None and start > until:
            continue
        common = {"addr": (number + 1) << 36, "size": row.bytes}
        has_stack = start is not None and row.phase != "backward"
        frames = _frames(profile, number) if has_stack else []
        if start is not None:
            history.append((start, {"action": "alloc", **common, "frames": frames}))
        if end is not None and (until is None or end <= until):
            history.append((end, {"action": "free_requested", **common, "frames": []}))
        else:
            block = {"address": common["addr"], "size": row.bytes, "state": "active_allocated"}
            blocks.append(block | {"frames": frames})
    if until is not None:
        _, last = max((each for each in history if each[1]["action"] == "alloc"), key=itemgetter(0))
        failure = {"action": "oom", "size": 1 << 40, "device_free": 0, "frames": last["frames"]}
        history.append((until, failure))
    entries = [entry for _, entry in sorted(history, key=itemgetter(0))]
    segments = [{"device": 0, "address": each["address"], "blocks": [each]} for each in blocks]
    return pickle.dumps({"segments": segments, "device_traces": [entries * has_history]})


def _frames(profile, number):
    table, found = profile._table, []
    frames, text, row = table.trace.frames, table.strings.text, table.rows.frame[number]
    while row >= 0:
        place = text(frames.file[row]), max(int(frames.line[row]), 1), text(frames.function[row])
        found.append(dict(zip(("filename", "line", "name"), place, strict=True)))
        row = frames.parent[row]
    return found
