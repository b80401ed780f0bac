"""Reads out-of-memory events, whose fields the event tree does not expose to Python."""

import gzip
import json
import shutil
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from memprof.readers import chrome
from memprof.readers.chrome.devices import device_name
from memprof.readers.live.names import text_of
from memprof.readers.live.objects import OomDetails
from memprof.readers.live.torch_versions import HAS_TRACE_ACTIVITIES
from memprof.semantics.trace_patterns import FAILURE_EVENT
from memprof.trace import Ooms, Strings


def read(rows: list[tuple[int, int, int]], known: list[OomDetails], strings: Strings) -> Ooms:
    """Returns the table from each event's time, operator and frame in `rows`, and `known`
    fields."""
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


class ChromeExport:
    """A profiler's Chrome trace in a temporary file, since torch can export a result only once."""

    def __init__(self, export: Callable[[str], object]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="memprof-")
        self._path = Path(self._folder.name, "trace.json")
        export(str(self._path))

    def oom_details(self) -> list[OomDetails]:
        with self._path.open("rb") as stream:
            trace = chrome.read(stream)
        sizes = trace.ooms.requested.tolist(), trace.ooms.reserved.tolist()
        return list(zip(trace.strings.decode(trace.ooms.device), *sizes, strict=True))

    def copy_to(self, path: str) -> None:
        opener = gzip.open if str(path).endswith(".gz") else open
        with self._path.open("rb") as source, opener(path, "wb") as copy:
            shutil.copyfileobj(source, copy)

    def close(self) -> None:
        self._folder.cleanup()


def needs_export(result: Any) -> bool:
    """Whether a raw result has an out-of-memory event whose fields only its export shows."""
    return not HAS_TRACE_ACTIVITIES and any(
        text_of(event) == FAILURE_EVENT for event in result.events()
    )


def details(result: Any) -> list[OomDetails]:
    """Returns the fields of each event. This may use up the raw result's only export."""
    if HAS_TRACE_ACTIVITIES:
        return from_activities(result)
    with closing(ChromeExport(result.save)) as export:
        return export.oom_details()


def from_activities(result: Any) -> list[OomDetails]:
    """Returns the fields of each event without an export, or [] if torch does not show them."""
    if not HAS_TRACE_ACTIVITIES:
        return []
    found = []
    with suppress(AttributeError, RuntimeError, ValueError, KeyError):
        failed = [each for each in result.trace_activities() if text_of(each) == FAILURE_EVENT]
        for activity in sorted(failed, key=lambda each: each.timestamp()):
            args = json.loads(f"{{{activity.metadata_json()}}}")
            device = device_name(args["Device Type"], args["Device Id"])
            found.append((device, args["Bytes"], args["Total Reserved"]))
    return found
