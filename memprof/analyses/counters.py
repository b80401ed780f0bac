"""What a device's allocator counters say about the whole run, including unrecorded steps."""

from typing import NamedTuple

from memprof.inference import AllocationTable
from memprof.trace import NONE, Readings


class RunPeak(NamedTuple):
    bytes: int
    step: int  # as the script counts its steps
    is_at_end: bool  # the peak came after the last complete step


def counted_peak(table: AllocationTable, device: str) -> RunPeak | None:
    """Returns the whole run's peak, or None for a device without counters, a window or a
    prediction."""
    own = counter_readings(table, device)
    if not len(own) or not table.is_whole:
        return None
    first = own.highest.argmax()
    return RunPeak(int(own.highest[first]), int(own.step[first]), own.allocated[first] == NONE)


def counter_readings(table: AllocationTable, device: str) -> Readings:
    readings = table.trace.readings
    return readings.take(readings.device == table.strings.find(device))
