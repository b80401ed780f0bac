"""The bytes that were asked for, where an accelerator's allocator reports a larger block."""

import numpy as np

from memprof.inference import AllocationTable
from memprof.trace import Ints, Mask, Origin, pick
from memprof.trace.columns import join, scatter_max
from memprof.trace.shapes import BLOCK_SLACK, BLOCK_UNIT, view_bytes


def requested_bytes(table: AllocationTable, is_exact: Mask) -> Ints:
    """By a tensor's shape. One with no known shape may be a copy or a cast of a tensor of its
    forward operator, if a large block is a little more than that."""
    rows, uses = table.rows, table.trace.uses
    is_block = (rows.device != table.strings.find("cpu")) & (rows.origin != Origin.INFERRED)
    is_block &= ~is_exact
    slack = np.where(rows.bytes >= BLOCK_SLACK, BLOCK_SLACK, BLOCK_UNIT)

    def fits(row: Ints, size: Ints) -> Mask:
        is_large = size >= BLOCK_SLACK - BLOCK_UNIT
        spare = rows.bytes[row] - size
        return (size > 0) & (spare >= 0) & (spare < np.where(is_large, slack[row], BLOCK_UNIT))

    own = view_bytes(table.strings, rows.shape, rows.dtype)
    is_known = is_block & fits(rows.id, own)
    forward = pick(table.run_index.autograd.forward, rows.maker)
    layer = np.where(forward >= 0, forward, rows.maker)
    unknown = np.flatnonzero(is_block & ~is_known & (layer >= 0) & (slack > BLOCK_UNIT))
    sizes = np.append(view_bytes(table.strings, uses.shape, uses.dtype), own[is_known])
    at, source = join(layer[unknown], np.append(uses.op, layer[is_known]))
    row, size = np.tile(unknown[at], 3), np.outer([1, 2, 4], sizes[source]).ravel() // 2
    best = scatter_max(row, size * fits(row, size), len(rows), 0)
    return np.select([is_known, best > 0], [own, best], rows.bytes)
