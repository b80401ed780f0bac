"""Out-of-memory events. The event tree shows Python none of their fields."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from memprof.readers import chrome
from memprof.readers.chrome.devices import device_name
from memprof.readers.live.names import text_of
from memprof.readers.live.objects import OomDetails
from memprof.semantics.marks import FAILURE_EVENT
from memprof.trace import Ooms, Strings


def read(rows: list[tuple[int, int, int]], known: list[OomDetails], strings: Strings) -> Ooms:
    """`rows` are the time, operator and frame of each event, and `known` the rest."""
    if not rows:
        return Ooms.of()
    time, op, frame = np.array(sorted(rows), np.int64).T
    if len(known) != len(rows):
        return Ooms.of(time=time, op=op, frame=frame)
    devices, requested, reserved = zip(*known, strict=True)
    device = strings.codes(devices)
    return Ooms.of(
        device=device, time=time, requested=requested, reserved=reserved, op=op, frame=frame
    )


def details(result: Any) -> list[OomDetails]:
    """For a result that no one else will export, since that can be done just once."""
    if hasattr(result, "trace_activities"):
        return from_activities(result)
    with tempfile.TemporaryDirectory(prefix="memprof-") as folder:
        result.save(str(Path(folder, "trace.json")))
        return from_export(Path(folder, "trace.json"))


def from_export(path: Path) -> list[OomDetails]:
    """Older versions of torch give the fields only in the Chrome export."""
    with path.open("rb") as stream:
        trace = chrome.read(stream)
    sizes = trace.ooms.requested.tolist(), trace.ooms.reserved.tolist()
    return list(zip(trace.strings.decode(trace.ooms.device), *sizes, strict=True))


def from_activities(result: Any) -> list[OomDetails]:
    """Newer versions of torch give the fields as a fragment of JSON."""
    found = []
    with suppress(AttributeError, RuntimeError, ValueError, KeyError):
        failed = [each for each in result.trace_activities() if text_of(each) == FAILURE_EVENT]
        for activity in sorted(failed, key=lambda each: each.timestamp()):
            args = json.loads(f"{{{activity.metadata_json()}}}")
            device = device_name(args["Device Type"], args["Device Id"])
            found.append((device, args["Bytes"], args["Total Reserved"]))
    return found
