"""What the commands need from a profile beyond the public API."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from memprof.analyses import budget
from memprof.analyses.budget import Check
from memprof.analyses.evidence import require_clock, require_flow
from memprof.analyses.notes import check_notes, device_notes
from memprof.api import log
from memprof.api.charts import ChartRequest, plot_comparison
from memprof.api.profile import Device, MemoryProfile
from memprof.api.source_files import find_sources
from memprof.api.writers import check_options, open_output
from memprof.errors import EvidenceError, InputError
from memprof.predict.patch import Patch, make_patch
from memprof.predict.summary import Summary, summarize
from memprof.trace.names import TOTAL
from memprof.trace.notes import RankedNotes
from memprof.views import formats
from memprof.views.progress import progress_bar


def summary_of(profile: MemoryProfile, device: Device = None) -> Summary:
    """Returns the data behind `repr(profile)`, for any device."""
    with log.stage("analysing the peak"), progress_bar("Analysing the peak"):
        return summarize(profile._table, device)


def notes_of(profile: MemoryProfile, device: Device) -> RankedNotes:
    return device_notes(profile._table, device)


def notes_on_checks(profile: MemoryProfile, checks: Sequence[Check]) -> RankedNotes:
    return check_notes(profile._table, checks)


def patch_of(
    profile: MemoryProfile, recording: str, source: str | None = None, device: Device = None
) -> tuple[Patch, Path, list[str]]:
    """Returns the patch for the profile that was loaded from `recording`, the folder in which it
    applies, and the source files that were not found."""
    if profile.predicted:
        raise InputError(
            "A patch needs a measurement, and this is a prediction. Use the recording."
        )
    require_flow(profile._whole, "A patch")
    with log.stage("finding the source files"):
        files = find_sources(profile._whole, recording, source)
    with log.stage("placing and predicting the edits"), progress_bar("Making the patch"):
        return make_patch(profile._whole, files.by_digest, device), files.folder, files.missing


def start_time(profile: MemoryProfile) -> int:
    """Returns the time that `--time` counts from. Raises `InputError` if times are not real."""
    require_clock(profile._table)
    return profile._table.start


def is_simulated(profile: MemoryProfile) -> bool:
    return profile._table.is_simulated


def save_comparison(
    profiles: Mapping[str, MemoryProfile],
    path: str,
    kind: str,
    device: Device,
    dpi: float | None,
    **options: Any,
) -> None:
    """Saves the figure of `memprof.plot`, whole or not at all."""
    from memprof.views import figures

    suffix, request = formats.suffix_of(path, formats.PICTURES), ChartRequest(**options)
    check_options(suffix, request, dpi)
    tables = {name: each._table for name, each in profiles.items()}
    figure = plot_comparison(tables, kind, device, request, is_for_file=True)
    with open_output(path) as stream:
        figures.save(figure, stream, suffix[1:], dpi)


def run_peak(profile: MemoryProfile, device: Device) -> int:
    """Returns the peak bytes, including unrecorded steps if the allocator counted those."""
    return budget.run_peak(profile.peak(device))


def check_run(
    profile: MemoryProfile, name: str, limits: Sequence[int], device: Device
) -> list[Check]:
    """Checks the peak against each limit.

    Raises `EvidenceError` if every check passes but the recording may have missed the real peak.
    """
    table = profile._table
    checks = [each for limit in limits for each in budget.check(table, {TOTAL: limit}, device)]
    if all(each.passed for each in checks) and (
        caveat := budget.caveat(table, min(limits), device)
    ):
        raise EvidenceError(f"{name} cannot pass: {caveat}")
    return checks


def require_comparable(baseline: MemoryProfile, profile: MemoryProfile) -> None:
    """Refuses to compare a CPU run with an accelerator run, whichever device is being checked.

    A GPU run allocates almost nothing on the CPU, so it would always pass there.
    """
    old, new = (each.devices[0] for each in (baseline, profile))
    if (old == "cpu") != (new == "cpu"):
        raise EvidenceError(
            f"the baseline ran on {old} and this run on {new}, so comparing them proves nothing. "
            "Record both on the same kind of device."
        )


def require_complete_baseline(baseline: MemoryProfile, name: str, device: Device) -> None:
    """Refuses a baseline that may have missed its real peak, since exceeding it shows no growth."""
    if caveat := budget.caveat(baseline._table, run_peak(baseline, device), device):
        raise EvidenceError(f"{name} is no baseline: {caveat}")
