"""Whether a run kept to its limits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from memprof.trace.names import TOTAL
from memprof.units import format_size
from memprof.views.document import Paragraph, Part
from memprof.views.peak import categories
from memprof.views.phrases import shares

if TYPE_CHECKING:
    from memprof.analyses.budget import Check


def check_parts(results: Sequence[Check]) -> list[Part]:
    parts: list[Part] = []
    for each in results:
        size, subject = (
            each.bytes,
            "The peak" if each.name == TOTAL else f"The {each.name} peak",
        )
        verdict = "within" if each.passed else f"{format_size(size - each.limit)} over"
        limit = f"{verdict} the limit of {format_size(each.limit)}"
        text = f"{subject} on {each.peak.device} is {format_size(size)}, {limit}."
        parts.append(Paragraph("Passed:" if each.passed else "Failed:", text))
        if not each.passed:
            parts.append(categories(each.peak))
            parts.append(shares("top lines", each.peak.by("source").head(5), each.peak.bytes))
    return parts
