"""The summary: the peak, what to change, and what makes it up, on one screen."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd

from memprof.text import listed
from memprof.units import format_size
from memprof.views.allocator import out_of_memory_parts
from memprof.views.common import dataframe_table, important_notes, minor_notes
from memprof.views.document import Paragraph, Part
from memprof.views.peak import peak_parts
from memprof.views.verdict import verdict

if TYPE_CHECKING:
    from memprof.analyses.accounting import Accounting
    from memprof.predict.summary import Summary

_MAX_FINDINGS = 3  # shown in full; one fewer if notes or an OOM need the room
_MAX_REASONS = 3
_NOTABLE_DIVISOR = 20  # a twentieth of the peak


def summary(found: Summary) -> list[Part]:
    important = important_notes(found.notes)
    minor = minor_notes(found.notes, "`memprof summary FILE --verbose`, or `profile.notes`")
    if found.peak is None or found.contents is None:
        usage = found.usage if found.usage is not None else pd.DataFrame()
        return [
            *important,
            dataframe_table(usage[["allocated_bytes", "count"]].head(20).reset_index()),
            *minor,
        ]
    lead, *parts = peak_parts(found.peak, found.contents, found.other_peaks)
    limit = _MAX_FINDINGS - (len(important) > 1 or found.oom is not None)
    return [
        *verdict_parts(found),
        lead,
        *higher_peak(found),
        *important,
        *finding_parts(found, limit),
        *parts,
        *minor,
    ]


def verdict_parts(found: Summary) -> list[Part]:
    """Returns whether the run fits, if it was simulated."""
    return verdict(found.verdict) if found.verdict else []


def finding_parts(found: Summary, limit: int | None = None) -> list[Part]:
    """Returns any out-of-memory error, and up to `limit` findings."""
    failure = out_of_memory_parts(found.oom)[:2] if found.oom and not found.verdict else []
    return [*failure, *_findings(found, limit)]


def higher_peak(found: Summary) -> list[Part]:
    """Returns the whole run's peak, if it is above the recorded one."""
    if found.peak is None or found.run_peak is None:
        return []
    whole, recorded = format_size(found.run_peak), format_size(found.peak.bytes)
    if found.run_peak <= found.peak.bytes or whole == recorded:
        return []
    return [Paragraph(f"The whole run reached {whole},", "outside what was recorded.")]


def _findings(found: Summary, limit: int | None) -> list[Part]:
    if found.findings is None:
        return []
    parts: list[Part] = []
    for number, row in enumerate(found.findings.iloc[:limit].to_dict("records"), 1):
        parts += [
            Paragraph(f"{number}. {row['kind']}, {format_size(row['bytes'])}:", row["message"]),
            Paragraph("   Fix:", row["fix"]),
        ]
    rest = found.findings.iloc[len(parts) // 2 :]
    sentences = [] if len(found.findings) else ["No findings."]
    sentences += _accounting(found.accounting, len(found.findings) > 0) if found.accounting else []
    if len(rest):
        named = [
            f"{kind} {format_size(size)}" + (f" ({holder})" if isinstance(holder, str) else "")
            for kind, size, holder in rest[["kind", "bytes", "holder"]].to_numpy()[:_MAX_FINDINGS]
        ]
        sentences.append(f"{len(rest)} more in findings() or --json: {', '.join(named)}.")
    if found.leaks_unchecked:
        sentences.append(found.leaks_unchecked)
    return [*parts, *([Paragraph("", " ".join(sentences))] if sentences else [])]


def _accounting(parts: Accounting, has_findings: bool) -> list[str]:
    """Says how much of the peak is needed. If none could go, also says what it is made of."""
    needed = sum(parts.needed.values())
    peak = needed + parts.avoidable + parts.unused + parts.untraced
    rest = [
        f"{format_size(size)} is {what}"
        for size, what in ((parts.unused, "not read again"), (parts.untraced, "untraced"))
        if size and size * _NOTABLE_DIVISOR >= peak
    ]
    largest = [f"{parts.largest}."] if parts.largest else []
    if has_findings:
        avoidable = [f"up to {format_size(parts.avoidable)} could go"] if parts.avoidable else []
        amounts = [f"{format_size(needed)} is needed", *rest, *avoidable]
        return [f"Of the peak, {listed(amounts)}.", *largest]
    shares = [
        f"{size / peak:.0%} {reason}"
        for reason, size in list(parts.needed.items())[:_MAX_REASONS]
        if size * _NOTABLE_DIVISOR >= peak
    ]
    made_of = f" ({', '.join(shares)})" if shares else ""
    amounts = [f"{format_size(needed)} is needed{made_of}", *rest]
    return [f"Of the peak, {listed(amounts)}.", *largest, "To lower it, see `suggest`."]
