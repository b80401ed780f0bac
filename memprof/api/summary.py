"""What `repr(profile)` shows, for any device and as data."""

from memprof.analyses.summary import Summary, summarize
from memprof.api.profile import Device, MemoryProfile


def summary_of(profile: MemoryProfile, device: Device = None) -> Summary:
    return summarize(profile._table, device)


def start_of(profile: MemoryProfile) -> int:
    return profile._table.start


def is_simulated(profile: MemoryProfile) -> bool:
    return profile._table.is_simulated
