"""Holding a run to limits on its memory."""

from collections.abc import Sequence

from memprof.analyses import budget
from memprof.analyses.budget import Check
from memprof.api.profile import Device, MemoryProfile
from memprof.errors import EvidenceError
from memprof.trace.names import TOTAL


def run_peak(profile: MemoryProfile, device: Device) -> int:
    """Of the whole run, where the allocator counted it."""
    return budget.run_peak(profile.peak(device))


def check_run(
    profile: MemoryProfile, name: str, limits: Sequence[int], device: Device
) -> list[Check]:
    """Raises where passing would prove nothing."""
    table = profile._table
    checks = [each for limit in limits for each in budget.check(table, {TOTAL: limit}, device)]
    if all(each.passed for each in checks) and (
        caveat := budget.caveat(table, min(limits), device)
    ):
        raise EvidenceError(f"{name} cannot pass: {caveat}")
    return checks


def require_comparable(baseline: MemoryProfile, profile: MemoryProfile) -> None:
    """Whichever device is asked about: a GPU's run leaves next to nothing on the CPU."""
    old, new = (each.devices[0] for each in (baseline, profile))
    if (old == "cpu") != (new == "cpu"):
        raise EvidenceError(
            f"the baseline ran on {old} and this run on {new}, so comparing them proves nothing. "
            "Record both on the same kind of device."
        )


def require_whole_baseline(baseline: MemoryProfile, name: str, device: Device) -> None:
    """For a run that is over it: growth is unproven if the baseline's own peak may be too low."""
    if caveat := budget.caveat(baseline._table, run_peak(baseline, device), device):
        raise EvidenceError(f"{name} is no baseline: {caveat}")
