"""Estimates the bytes that were requested of an accelerator's allocator, which reports the larger
size of each block."""

import numpy as np

from memprof.inference import AllocationTable, Rows
from memprof.trace import BEFORE, Ints, Mask, Origin, pick
from memprof.trace.columns import group_ids, join, rank_in_group, scatter_max, scatter_min
from memprof.trace.nesting import latest
from memprof.trace.shapes import BLOCK_SLACK, BLOCK_UNIT, view_bytes

_CASTS = (1, 2, 4, 8)  # the size of a copy, in halves of its source. The last is a mask's as float


def requested_bytes(table: AllocationTable, is_exact: Mask) -> Ints:
    """Computes each row's bytes from its shape, where that is known.

    Equal calls request equal scratch, so the smallest of their blocks is nearest to the request.
    Unless the addresses show that such a block has no padding, it is assumed to be a copy or a cast
    of one of its forward operator's tensors, if it is only slightly larger than that would be.
    """
    rows, uses = table.rows, table.trace.uses
    is_block = (rows.device != table.strings.find("cpu")) & (rows.origin != Origin.INFERRED)
    is_block &= ~is_exact
    if not is_block.any():
        return rows.bytes

    def fits(block: Ints, size: Ints) -> Mask:
        is_large = (size >= BLOCK_SLACK - BLOCK_UNIT) & (block >= BLOCK_SLACK)
        spare = block - size
        return (size > 0) & (spare >= 0) & (spare < np.where(is_large, BLOCK_SLACK, BLOCK_UNIT))

    own = view_bytes(table.strings, rows.shape, rows.dtype)
    is_known = is_block & fits(rows.bytes, own)
    kind = _in_equal_calls(table)
    smallest = scatter_min(kind, rows.bytes, len(rows))[kind]
    block = np.where(is_block & fits(rows.bytes, smallest), smallest, rows.bytes)
    is_unpadded = scatter_max(kind, rows.bytes * _was_split(rows), len(rows), 0)[kind] == block

    forward = pick(table.run_index.autograd.forward, rows.maker)
    layer = np.where(forward >= 0, forward, rows.maker)
    is_unknown = is_block & ~is_known & ~is_unpadded & (layer >= 0) & (block >= BLOCK_SLACK)
    unknown = np.flatnonzero(is_unknown)
    sizes = np.append(view_bytes(table.strings, uses.shape, uses.dtype), own[is_known])
    at, source = join(layer[unknown], np.append(uses.op, layer[is_known]))
    row, size = np.tile(unknown[at], len(_CASTS)), np.outer(_CASTS, sizes[source]).ravel() // 2
    best = scatter_max(row, size * fits(block[row], size), len(rows), 0)
    return np.select([is_known, best > 0], [own, best], block)


def _in_equal_calls(table: AllocationTable) -> Ints:
    """Returns for each scratch tensor the first row like it, from a call of the same operator with
    the same shapes. Any other row gets its own id."""
    rows, ops = table.rows, table.trace.ops
    made = np.flatnonzero(table.run_index.lifetimes.is_scratch)
    made = made[pick(ops.shapes, rows.maker[made]) >= 0]
    op, found = rows.maker[made], np.arange(len(rows))
    kind, first = group_ids(ops.name[op], ops.shapes[op], rank_in_group(op), rows.device[made])
    found[made] = made[first][kind]
    return found


def _was_split(rows: Rows) -> Mask:
    """Marks the blocks that had free memory of their segment right after them. The allocator cut
    those to the requested size. An address is inside a segment if some block extends across it."""
    placed = np.flatnonzero(rows.address >= 0)
    own = rows.take(placed[np.argsort(rows.address[placed], kind="stable")])
    end = own.address + own.bytes
    is_inside = pick(np.maximum.accumulate(end), own.address.searchsorted(end) - 1) > end
    following = latest(own.address, own.start, end, own.start)
    found = np.zeros(len(rows), bool)
    found[own.id] = is_inside & (pick(own.end, following, BEFORE) <= own.start)
    return found
