"""Facts about a recording that changes need. Each is computed once, when first used."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from memprof.analyses.findings.context import FindingContext
from memprof.graph.flow import Saves
from memprof.graph.matching import ops_named, under
from memprof.graph.phases import BACKWARD
from memprof.graph.unused_forward import UnusedForward, outside_training
from memprof.inference import AllocationTable
from memprof.inference.workspaces import workspaces, workspaces_of_calls
from memprof.predict.axes import BatchScaling
from memprof.predict.axes.interaction import SampleInteraction
from memprof.predict.axes.separate_batches import collected_from_batches
from memprof.predict.modules import Modules
from memprof.predict.step.checkpoints import RecordedCheckpoints, find_checkpoints
from memprof.predict.step.release_times import last_readers, release_times
from memprof.predict.step.requested import requested_bytes
from memprof.predict.step.variables import VariableTracker
from memprof.semantics.operators import BATCH_NORMS, CONCATENATIONS, CONVOLUTIONS
from memprof.semantics.trace_patterns import KEY_VALUE_CACHE
from memprof.trace import NONE, Category, Ints, Mask, pick
from memprof.trace.columns import group_ids, mask_of, scatter_add, scatter_max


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
        return requested_bytes(self.table, self.is_workspace)

    @cached_property
    def batch(self) -> BatchScaling:
        is_fixed = self.is_workspace | self._is_workspace_of_call
        return BatchScaling(self.table, self.requested, is_fixed)

    @cached_property
    def is_collected(self) -> Mask:
        """The results that a loop without backward collects from separate batches."""
        has_batch = self.batch.power[: len(self.table.trace.allocations)] > 0
        found = np.zeros(len(has_batch), bool)
        if self.outside_training.any():
            for device in np.unique(self.table.rows.device[self.batch.power > 0]).tolist():
                context = self.context_on(device)
                found |= collected_from_batches(context, has_batch, self.outside_training)
        return self.padded_to_rows(found)

    @cached_property
    def scales_evaluation(self) -> bool:
        """Whether a run that trains has an evaluation with the same batch size."""
        makers = self.table.rows.maker[self.batch.power > 0]
        is_scaled = pick(self.outside_training, makers, False).any()
        return bool(is_scaled and self.table.run_index.autograd.has_backward.any())

    @cached_property
    def outside_training(self) -> Mask:
        return outside_training(self.table.run_index)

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
        devices = np.unique(self.table.rows.device[self.table.labelled(Category.PARAMETER)])
        return release_times(self.table, self._variables, map(self.context_on, devices.tolist()))

    def context_on(self, device: int) -> FindingContext:
        """Returns a context with the requested bytes, in which no padding hides a copy's size."""
        table = replace(self.table, rows=self.table.rows.replace(bytes=self.requested))
        return FindingContext(table, table.strings.text(device))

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

    @cached_property
    def workspace_of_calls(self) -> int:
        """The bytes that each matrix product takes for itself, or 0 if workspaces are kept."""
        return min(self.table.rows.bytes[self._is_workspace_of_call].tolist(), default=0)

    @cached_property
    def _is_workspace_of_call(self) -> Mask:
        return self.padded_to_rows(workspaces_of_calls(self.table.run_index))
