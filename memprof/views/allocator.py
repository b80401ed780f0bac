"""The text for an out-of-memory error, and for fragmentation."""

from __future__ import annotations

from typing import TYPE_CHECKING

from memprof.units import format_size
from memprof.views.common import dataframe_table, describe_location, note_parts, shares
from memprof.views.document import Paragraph, Part

if TYPE_CHECKING:
    from memprof.analyses.fragmentation import Fragmentation
    from memprof.analyses.oom import OutOfMemory


def out_of_memory_parts(found: OutOfMemory) -> list[Part]:
    size = (
        "an unknown amount" if found.requested_bytes is None else format_size(found.requested_bytes)
    )
    place = describe_location(found.op or "the program", found.module, found.source)
    times = f" (the last of {found.count} failures)" if found.count > 1 else ""
    return [
        Paragraph(f"Out of memory on {found.device}:", f"{place} asked for {size}{times}."),
        Paragraph("", found.verdict),
        shares(
            "alive at the failure", found.alive, found.allocated_bytes, found.partial_categories
        ),
    ]


def fragmentation_parts(found: Fragmentation) -> list[Part]:
    allocated, reserved = format_size(found.peak_bytes), format_size(found.reserved_at_peak_bytes)
    parts: list[Part] = [
        Paragraph(
            f"At the peak on {found.device}:",
            f"{allocated} allocated of {reserved} reserved. The most reserved is "
            f"{format_size(found.max_reserved_bytes)}.",
        )
    ]
    if found.largest_free_block is None or found.pinned is None:
        return [
            *parts,
            *note_parts(["Free blocks and pinned segments need an allocator snapshot."]),
        ]
    parts.append(Paragraph("Largest free block at the end:", format_size(found.largest_free_block)))
    if len(found.pinned):
        parts.append(Paragraph("", f"{len(found.pinned)} small allocation(s) pin large segments."))
        parts.append(dataframe_table(found.pinned.head(8).reset_index()))
    return parts
