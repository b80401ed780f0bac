"""Facts about a recording that changes need. Each is computed once, when first used."""

from functools import cached_property

import numpy as np

from memprof.graph.flow import Saves
from memprof.graph.matching import ops_named, under
from memprof.graph.phases import BACKWARD
from memprof.graph.unused_forward import UnusedForward
from memprof.inference import AllocationTable
from memprof.inference.workspaces import workspaces, workspaces_of_calls
from memprof.predict.axes import BatchScaling
from memprof.predict.axes.interaction import SampleInteraction
from memprof.predict.modules import Modules
from memprof.predict.step.checkpoints import RecordedCheckpoints, find_checkpoints
from memprof.predict.step.release_times import last_readers, release_times
from memprof.predict.step.variables import VariableTracker
from memprof.semantics.operators import BATCH_NORMS, CONCATENATIONS, CONVOLUTIONS
from memprof.semantics.trace_patterns import KEY_VALUE_CACHE
from memprof.trace import NONE, Category, Ints, Mask, Origin, pick
from memprof.trace.columns import group_ids, join, mask_of, scatter_add, scatter_max
from memprof.trace.shapes import BLOCK_SLACK, BLOCK_UNIT, view_bytes


class RecordingFacts:
    """Unless stated otherwise, masks and columns are over the rows of a whole run's allocation
    table."""

    def __init__(self, table: AllocationTable) -> None:
        self.table = table

    def padded_to_rows(self, column: Mask) -> Mask:
        """Extends a mask over the trace's allocations with False for the inferred rows."""
        return np.append(column, np.zeros(len(self.table.rows) - len(column), bool))

    @cached_property
    def requested(self) -> Ints:
        return _requested_bytes(self.table, self.is_workspace)

    @cached_property
    def batch(self) -> BatchScaling:
        of_calls = self.padded_to_rows(workspaces_of_calls(self.table.run_index))
        return BatchScaling(self.table, self.requested, self.is_workspace | of_calls)

    @cached_property
    def samples(self) -> SampleInteraction:
        return SampleInteraction(self.table, self.batch)

    @cached_property
    def modules(self) -> Modules:
        return Modules(self.table)

    @cached_property
    def unused(self) -> UnusedForward:
        return UnusedForward(self.table.run_index)

    @cached_property
    def saves(self) -> Saves:
        """The tensors that forward passes saved. `node` is the autograd engine's event for the
        backward node."""
        run = self.table.run_index
        saves = run.saves.take(run.lifetimes.phase[run.saves.allocation] != BACKWARD)
        return saves.replace(node=pick(run.autograd.node, saves.node))

    @property
    def has_outlines(self) -> bool:
        return bool((self.table.trace.frames.outline >= 0).any())

    @cached_property
    def release_times(self) -> tuple[Ints, Ints]:
        return release_times(self.table, self._variables)

    @cached_property
    def maybe_collected(self) -> Mask:
        """The tensors that a list may hold for longer than any variable was seen to."""
        found = np.array(list(self._variables.maybe_collected), np.int64)
        return mask_of(found, len(self.table.rows))

    @cached_property
    def _variables(self) -> VariableTracker:
        return VariableTracker(self.table.run_index, last_readers(self.table))

    @cached_property
    def is_cache(self) -> Mask:
        trace = self.table.trace
        made_at = pick(trace.ops.frame, self.table.rows.maker)
        return pick(under(trace, KEY_VALUE_CACHE), made_at, False)

    @cached_property
    def is_convolution_scratch(self) -> Mask:
        table = self.table
        convolves = pick(ops_named(table.trace, CONVOLUTIONS), table.rows.maker, False)
        return convolves & self.padded_to_rows(table.run_index.lifetimes.is_scratch)

    @cached_property
    def updates_batch_norm_stats(self) -> Mask:
        """A mask of the operators that are a batch norm in training mode."""
        trace = self.table.trace
        writes = mask_of(trace.uses.op[trace.uses.writes > 0], len(trace.ops))
        return ops_named(trace, BATCH_NORMS) & writes

    @cached_property
    def changes_state(self) -> Mask:
        """A mask of the operators that write to a buffer or a weight, as spectral norm does, or
        append to a non-empty key-value cache. A batch norm's running statistics do not count."""
        table, ops, uses = self.table, self.table.trace.ops, self.table.trace.uses
        is_state = table.labelled(Category.BUFFER, Category.PARAMETER)[uses.allocation]
        writes = mask_of(uses.op[is_state & (uses.writes > 0)], len(ops))
        writes &= ~np.isin(ops.call, ops.call[self.updates_batch_norm_stats])
        extends = mask_of(
            table.rows.maker[self.is_cache & (self.cached_original == NONE)], len(ops)
        )
        return writes | (extends & ops_named(table.trace, CONCATENATIONS))

    @cached_property
    def checkpoints(self) -> RecordedCheckpoints:
        return find_checkpoints(self.table)

    @cached_property
    def cached_original(self) -> Ints:
        """For each row that an empty key-value cache created, the row that it is a copy of."""
        rows, trace = self.table.rows, self.table.trace
        uses, count = trace.uses, len(trace.ops)
        # Autocast records each operand twice.
        parts = uses.take(rows.maker[uses.allocation] != uses.op)
        parts = parts.take(group_ids(parts.op, parts.allocation)[1])
        is_first = ops_named(trace, CONCATENATIONS) & (scatter_add(parts.op, 1, count) == 1)
        given = np.where(is_first, scatter_max(parts.op, parts.allocation, count), NONE)
        return np.where(self.is_cache, pick(given, rows.maker), NONE)

    @cached_property
    def is_workspace(self) -> Mask:
        return self.padded_to_rows(workspaces(self.table.run_index))


def _requested_bytes(table: AllocationTable, is_exact: Mask) -> Ints:
    """Returns the requested bytes of each row, computed from its shape, since an accelerator's
    allocator reports the larger size of the block.

    A large block without a known shape is assumed to be a copy or a cast of one of its forward
    operator's tensors, if it is only slightly larger than that would be.
    """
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
