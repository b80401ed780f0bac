"""Memory that the allocator reserves but no tensor uses."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from memprof.allocator.caching import SMALL_SEGMENT
from memprof.analyses.devices import choose, rows_on
from memprof.analyses.evidence import require_times
from memprof.analyses.gap_compression import with_compressed_gaps
from memprof.analyses.timeline import CHART_BINS, thin, totals
from memprof.errors import EvidenceError
from memprof.inference import AllocationTable
from memprof.trace import Evidence, Ints, pick
from memprof.trace.columns import group_ids, scatter_add, scatter_max

_PINNED_BELOW = 4  # a segment is pinned if under a quarter of it is in use


@dataclass(frozen=True, eq=False, repr=False)
class Fragmentation:
    device: str
    timeline: pd.DataFrame  # allocated and reserved bytes, indexed by time_ns
    peak_bytes: int
    reserved_at_peak_bytes: int
    max_reserved_bytes: int
    largest_free_block: int | None  # this and `pinned` are None without a snapshot's blocks
    pinned: pd.DataFrame | None


def reserved(table: AllocationTable, device: str) -> tuple[Ints, Ints]:
    """Returns the times at which the reserved total is known, and its value from each time on."""
    own = table.totals
    own = own.take((own.device == table.strings.find(device)) & (own.reserved >= 0))
    if not own.reserved.any():
        why = (
            "only a caching allocator, such as CUDA's, keeps one. Use a recording or a snapshot "
            "from an accelerator."
        )
        if table.trace.has(Evidence.ALLOCATOR_HISTORY):
            why = "the snapshot lacks some segment events. Remove them from skip_actions."
        raise EvidenceError(f"The {device} memory of this trace has no reserved total: {why}")
    return own.time, own.reserved


def reserved_line(table: AllocationTable, device: str) -> tuple[Ints, Ints]:
    time, level = reserved(with_compressed_gaps(table), device)
    kept = thin(time, level, CHART_BINS)
    return time[kept], level[kept]


def fragmentation(table: AllocationTable, device: object = None) -> Fragmentation:
    require_times(table)
    name = choose(table, device)
    known, level = reserved(table, name)
    changes, allocated = totals(rows_on(table, name), table.start)
    time = np.union1d(known, changes[changes >= known[0]])
    allocated = allocated[np.searchsorted(changes, time, "right") - 1]
    level = level[np.searchsorted(known, time, "right") - 1]
    columns = {"allocated": allocated, "reserved": level}
    dataframe = pd.DataFrame(columns, pd.Index(time, name="time_ns"))
    sizes = int(allocated.max()), int(level[allocated.argmax()]), int(level.max())
    blocks = table.trace.blocks
    blocks = blocks.take(blocks.device == table.strings.find(name))
    if not len(blocks) or table.end < table.trace.end:  # the segments are those at the end
        return Fragmentation(name, dataframe, *sizes, None, None)

    segment, first = group_ids(blocks.segment)
    is_live = blocks.allocation >= 0
    size = scatter_add(segment, blocks.bytes, len(first))[segment]
    used = scatter_add(segment, blocks.bytes * is_live, len(first))[segment]
    # The pool for small blocks is expected to be sparse. An expandable segment can give up its
    # free pages, whatever else it holds.
    is_pinned = (size > SMALL_SEGMENT) & (used * _PINNED_BELOW < size)
    pins = np.flatnonzero(is_live & is_pinned & (not table.trace.is_expandable))
    pins = pins[np.argsort((used - size)[pins], kind="stable")]
    rows = table.rows
    row = scatter_max(rows.id, np.arange(len(rows)), len(table.trace.allocations) + len(rows))
    row = row[blocks.allocation[pins]]
    pinned = pd.DataFrame(
        {
            "bytes": pick(rows.bytes, row),
            "segment_bytes": size[pins],
            "segment_free_bytes": (size - used)[pins],
            "category": table.strings.decode(pick(rows.category, row)),
            "source": table.strings.decode(pick(rows.source, row)),
        },
        pd.Index(blocks.allocation[pins], name="id"),
    )
    largest_free = int(blocks.bytes[~is_live].max(initial=0))
    return Fragmentation(name, dataframe, *sizes, largest_free, pinned)
