"""Out-of-memory events. The event tree shows Python none of their fields."""

import json
from contextlib import suppress
from typing import Any

import numpy as np

from memprof.readers.chrome.devices import device_name
from memprof.readers.live.names import text_of
from memprof.readers.live.objects import Failure
from memprof.trace import Ooms, Strings


def read(
    rows: list[tuple[int, int, int]], result: Any, known: list[Failure], strings: Strings
) -> Ooms:
    """`rows` are the time, operator and frame of each event. `record()` may know the rest."""
    if not rows:
        return Ooms.of()
    time, op, frame = np.array(sorted(rows), np.int64).T
    details = known or _from_activities(result)
    if len(details) != len(rows):
        return Ooms.of(time=time, op=op, frame=frame)
    devices, requested, reserved = zip(*details, strict=True)
    device = strings.codes(devices)
    return Ooms.of(
        device=device, time=time, requested=requested, reserved=reserved, op=op, frame=frame
    )


def _from_activities(result: Any) -> list[Failure]:
    """Newer versions of torch give the fields as a fragment of JSON."""
    found = []
    with suppress(AttributeError, RuntimeError, ValueError, KeyError):
        failed = [each for each in result.trace_activities() if text_of(each) == "[OutOfMemory]"]
        for activity in sorted(failed, key=lambda each: each.timestamp()):
            args = json.loads(f"{{{activity.metadata_json()}}}")
            device = device_name(args["Device Type"], args["Device Id"])
            found.append((device, args["Bytes"], args["Total Reserved"]))
    return found
