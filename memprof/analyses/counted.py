"""What a device's counters say about a whole run, recorded or not."""

from typing import NamedTuple

from memprof.inference import AllocationTable
from memprof.trace import NONE, Readings


class RunPeak(NamedTuple):
    bytes: int
    step: int  # the script's number for it
    is_at_end: bool  # it came after the end of the last whole step


def counted_peak(table: AllocationTable, device: str) -> RunPeak | None:
    """The peak of the whole run, where the device has counters."""
    own = counter_readings(table, device)
    if not len(own) or not table.is_whole:
        return None
    first = own.highest.argmax()
    return RunPeak(int(own.highest[first]), int(own.step[first]), own.allocated[first] == NONE)


def counter_readings(table: AllocationTable, device: str) -> Readings:
    readings = table.trace.readings
    return readings.take(readings.device == table.strings.find(device))
