"""The summary: the peak, what to change, and what makes it up, on one screen."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd

from memprof.units import format_size
from memprof.views.allocator import out_of_memory
from memprof.views.common import frame, note_parts
from memprof.views.document import Paragraph, Part
from memprof.views.peak import peak_parts
from memprof.views.verdict import verdict

if TYPE_CHECKING:
    from memprof.analyses.summary import Summary

_MOST_FINDINGS = 3  # in full, and one fewer where notes or a failure need the room


def summary(found: Summary) -> list[Part]:
    if found.peak is None:
        usage = found.usage if found.usage is not None else pd.DataFrame()
        return [
            frame(usage[["allocated_bytes", "count"]].head(20).reset_index()),
            *note_parts(found.notes),
        ]
    lead, *parts = peak_parts(found.peak, found.classes, found.other_peaks)
    most = _MOST_FINDINGS - (len(found.notes) > 1 or found.oom is not None)
    return [*opening(found), lead, *verdicts(found, most), *parts, *note_parts(found.notes)]


def opening(found: Summary) -> list[Part]:
    return verdict(found.verdict) if found.verdict else []


def verdicts(found: Summary, most: int | None = None) -> list[Part]:
    failure = out_of_memory(found.oom)[:2] if found.oom and not found.verdict else []
    return [*_higher_peak(found), *failure, *_findings(found, most)]


def _higher_peak(found: Summary) -> list[Part]:
    if found.peak is None or found.run_peak is None:
        return []
    whole, recorded = format_size(found.run_peak), format_size(found.peak.bytes)
    if found.run_peak <= found.peak.bytes or whole == recorded:
        return []
    return [Paragraph(f"The whole run reached {whole},", "outside what was recorded.")]


def _findings(found: Summary, most: int | None) -> list[Part]:
    if found.findings is None:
        return []
    parts: list[Part] = []
    for number, row in enumerate(found.findings.iloc[:most].to_dict("records"), 1):
        parts += [
            Paragraph(f"{number}. {row['kind']}, {format_size(row['bytes'])}:", row["message"]),
            Paragraph("   Fix:", row["fix"]),
        ]
    rest = found.findings.iloc[len(parts) // 2 :]
    said = [] if len(found.findings) else ["No findings."]
    if len(rest):
        named = [
            f"{kind} {format_size(size)}" + (f" ({holder})" if isinstance(holder, str) else "")
            for kind, size, holder in rest[["kind", "bytes", "holder"]].to_numpy()[:_MOST_FINDINGS]
        ]
        said.append(f"{len(rest)} more in findings() or --json: {', '.join(named)}.")
    if found.leaks is None:
        said.append("To find a leak, record three steps or more: this has fewer.")
    return [*parts, *([Paragraph("", " ".join(said))] if said else [])]
