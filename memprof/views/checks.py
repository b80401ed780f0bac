"""The text for whether a run stayed within its limits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from memprof.trace.names import TOTAL
from memprof.units import format_size, is_significant
from memprof.views.common import shares
from memprof.views.document import Paragraph, Part
from memprof.views.peak import categories

if TYPE_CHECKING:
    from memprof.analyses.budget import Check
    from memprof.analyses.unrecorded import Excess


def check_parts(results: Sequence[Check | Excess]) -> list[Part]:
    parts: list[Part] = []
    for each in results:
        if isinstance(each, tuple):
            parts.append(_verdict(each.subject, each.device, each.bytes, each.limit))
            parts.append(Paragraph("", "It was counted but not recorded, so it has no breakdown."))
            continue
        subject = "The peak" if each.name == TOTAL else f"The {each.name} peak"
        parts.append(_verdict(subject, each.peak.device, each.bytes, each.limit))
        if each.passed:
            continue
        if is_significant(each.bytes - each.peak.bytes, each.peak.bytes):
            recorded = format_size(each.peak.bytes)
            parts.append(Paragraph("", f"The recorded part reaches only {recorded}:"))
        parts.append(categories(each.peak))
        parts.append(shares("top lines", each.peak.by("source").head(5), each.peak.bytes))
    return parts


def _verdict(subject: str, device: str, size: int, limit: int) -> Paragraph:
    verdict = "within" if size <= limit else f"{format_size(size - limit)} over"
    return Paragraph(
        "Passed:" if size <= limit else "Failed:",
        f"{subject} on {device} is {format_size(size)}, {verdict} the limit of "
        f"{format_size(limit)}.",
    )
