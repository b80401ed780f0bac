"""The phrases that findings share."""

import numpy as np

from memprof.analyses.findings.context import FindingContext
from memprof.trace import Ints
from memprof.trace.shapes import BLOCK_UNIT, view_bytes
from memprof.units import format_size


def tensor(context: FindingContext, row: int) -> str:
    """With its size, where the shape that was seen is that of a small part."""
    own = context.rows.take(np.array([row]))
    dtype, shape = context.strings.text(own.dtype[0]), context.strings.text(own.shape[0])
    size = format_size(int(own.bytes[0]))
    is_part = 2 * view_bytes(context.strings, own.shape, own.dtype)[0] + BLOCK_UNIT < own.bytes[0]
    if shape is None:
        return f"a tensor of {size}"
    return f"{dtype} {shape} in a storage of {size}" if is_part else f"{dtype} {shape}"


def source(context: FindingContext, row: int) -> str | None:
    return context.strings.text(context.rows.source[row])


def source_at(context: FindingContext, frame: int) -> str | None:
    return context.strings.text(context.run.places.frame_source[frame]) if frame >= 0 else None


def is_in_library(context: FindingContext, frame: int) -> bool:
    places = context.run.places
    return frame >= 0 and places.frame_source[frame] != places.frame_caller[frame]


def line(context: FindingContext, frame: int) -> str | None:
    """With the user's own line beside a library's."""
    places = context.run.places
    if frame < 0 or places.frame_source[frame] < 0:
        return None
    inner, own = (
        context.strings.text(c[frame]) for c in (places.frame_source, places.frame_caller)
    )
    return inner if own in (None, inner) else f"{inner} (called from {own})"


def origin(context: FindingContext, row: int) -> str:
    """Such as `float32 [8, 4] from train.py:12`."""
    place = line(context, int(context.rows.frame[row]))
    return f"{tensor(context, row)} from {place}" if place else tensor(context, row)


def describe_group(context: FindingContext, rows: Ints, shown: int) -> str:
    like = f"{len(rows):,} tensors like " if len(rows) > 1 else ""
    return like + origin(context, shown)


def effect(reduction: int) -> str:
    if reduction <= 0:
        return "That alone would not lower the peak."
    return f"That lowers the peak by {format_size(reduction)}."


def saving_bound(context: FindingContext, rows: Ints, size: int) -> str:
    """For a change whose effect on the other tensors is not known."""
    if not context.at_peak[rows].any():
        return f"That saves at most {format_size(size)}, but not at the peak."
    return f"That saves at most {format_size(size)}."
