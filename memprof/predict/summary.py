"""Collects the results that the summary shows."""

from dataclasses import dataclass

import pandas as pd

from memprof.analyses import dataframes
from memprof.analyses.accounting import Accounting, account
from memprof.analyses.counters import counted_peak
from memprof.analyses.devices import choose, devices
from memprof.analyses.findings import find_in
from memprof.analyses.findings.context import FindingContext
from memprof.analyses.groups import Grouping
from memprof.analyses.idle import idle_at_peak
from memprof.analyses.leaks import leaks_table, why_unchecked
from memprof.analyses.notes import device_notes
from memprof.analyses.oom import OutOfMemory, out_of_memory
from memprof.analyses.peak import Peak, find_peak
from memprof.analyses.peak_contents import PeakContents, contents_of
from memprof.inference import AllocationTable
from memprof.predict.checked import check, findings_table
from memprof.trace import Evidence
from memprof.trace.model import Simulation
from memprof.trace.notes import RankedNotes


@dataclass(frozen=True, eq=False)
class Summary:
    """A profile with no timeline has `usage` in place of a peak."""

    notes: RankedNotes
    peak: Peak | None = None
    run_peak: int | None = None  # by the allocator's counters, recorded or not
    other_peaks: dict[str, int] | None = None
    idle: "pd.Series[int] | None" = None
    leaks: pd.DataFrame | None = None  # None with too few steps
    leaks_unchecked: str | None = None  # the reason, if `leaks` is None
    findings: pd.DataFrame | None = None  # None for a prediction
    accounting: Accounting | None = None  # None for a prediction, and without data flow
    contents: PeakContents | None = None
    oom: OutOfMemory | None = None
    usage: pd.DataFrame | None = None
    verdict: Simulation | None = None  # None for a window or a prediction of one


def summarize(table: AllocationTable, device: object = None) -> Summary:
    name = choose(table, device)
    if not table.trace.has(Evidence.TIMES):
        usage = dataframes.usage(table, name, Grouping(("node", "op", "input_shapes")))
        return Summary(device_notes(table, name), usage=usage)
    context, is_measured = FindingContext(table, name), table.prediction is None
    peak, counted = context.highest, counted_peak(table, name)
    found = find_in(context) if is_measured else []
    checked = check(context, found)
    leaks = leaks_table(table, name, found)
    return Summary(
        notes=device_notes(table, name, peak.bytes),
        peak=peak,
        run_peak=counted.bytes if counted else None,
        other_peaks={each: find_peak(table, each).bytes for each in devices(table) if each != name},
        idle=idle_at_peak(peak),
        leaks=leaks,
        leaks_unchecked=why_unchecked(table) if leaks is None else None,
        findings=findings_table(context, checked) if is_measured else None,
        accounting=account(context, [each.finding for each in checked]) if is_measured else None,
        contents=contents_of(peak),
        oom=out_of_memory(table, device=device),
        verdict=table.trace.simulation if table.is_whole else None,
    )
