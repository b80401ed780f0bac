"""What changes need to know of a recording. Each part is worked out once, when first needed."""

from functools import cached_property

import numpy as np

from memprof.graph.flow import Saves
from memprof.graph.matching import ops_named, under
from memprof.graph.phases import BACKWARD
from memprof.graph.unused import Unused
from memprof.graph.workspaces import workspaces
from memprof.inference import AllocationTable
from memprof.predict.axes import BatchScaling
from memprof.predict.modules import Modules
from memprof.predict.step.release_times import last_readers, release_times
from memprof.predict.step.requests import requested_bytes
from memprof.predict.step.variables import VariableTracker
from memprof.semantics.marks import KEY_VALUE_CACHE
from memprof.semantics.operators import BATCH_NORMS, CONVOLUTIONS, JOINS
from memprof.trace import NONE, Category, Ints, Mask, pick
from memprof.trace.columns import group_ids, mask_of, scatter_add, scatter_max


class RecordingFacts:
    """Masks and columns are over the rows of a whole run's ledger."""

    def __init__(self, table: AllocationTable) -> None:
        self.table = table

    def padded_to_rows(self, column: Mask) -> Mask:
        """A mask over the trace's allocations, which the inferred rows follow."""
        return np.append(column, np.zeros(len(self.table.rows) - len(column), bool))

    @cached_property
    def requested(self) -> Ints:
        return requested_bytes(self.table, self.is_workspace)

    @cached_property
    def batch(self) -> BatchScaling:
        return BatchScaling(self.table, self.requested, self.is_workspace)

    @cached_property
    def modules(self) -> Modules:
        return Modules(self.table)

    @cached_property
    def unused(self) -> Unused:
        return Unused(self.table.run_index)

    @cached_property
    def saves(self) -> Saves:
        """What forward passes saved, with the engine's event for a node."""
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
        """What a list may hold for longer than any variable was seen to."""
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
        """For each operator: a batch norm in training."""
        trace = self.table.trace
        writes = mask_of(trace.uses.op[trace.uses.writes > 0], len(trace.ops))
        return ops_named(trace, BATCH_NORMS) & writes

    @cached_property
    def changes_state(self) -> Mask:
        """For each operator: it writes to a buffer or a weight, as spectral norm does, or adds to a
        cache that was not empty. A batch norm's bookkeeping does not count."""
        table, ops, uses = self.table, self.table.trace.ops, self.table.trace.uses
        is_state = table.labelled(Category.BUFFER, Category.PARAMETER)[uses.allocation]
        writes = mask_of(uses.op[is_state & (uses.writes > 0)], len(ops))
        writes &= ~np.isin(ops.call, ops.call[self.updates_batch_norm_stats])
        extends = mask_of(
            table.rows.maker[self.is_cache & (self.cached_original == NONE)], len(ops)
        )
        return writes | (extends & ops_named(table.trace, JOINS))

    @cached_property
    def cached_original(self) -> Ints:
        """For each row that an empty cache made, what it is a copy of."""
        rows, trace = self.table.rows, self.table.trace
        uses, count = trace.uses, len(trace.ops)
        parts = uses.take(rows.maker[uses.allocation] != uses.op)  # autocast mentions each again
        parts = parts.take(group_ids(parts.op, parts.allocation)[1])
        is_first = ops_named(trace, JOINS) & (scatter_add(parts.op, 1, count) == 1)
        given = np.where(is_first, scatter_max(parts.op, parts.allocation, count), NONE)
        return np.where(self.is_cache, pick(given, rows.maker), NONE)

    @cached_property
    def is_workspace(self) -> Mask:
        return self.padded_to_rows(workspaces(self.table.run_index))
