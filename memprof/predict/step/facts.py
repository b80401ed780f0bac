"""What changes need to know of a recording. Each part is worked out once, when first needed."""

from functools import cached_property

import numpy as np

from memprof.graph.flow import Saves
from memprof.graph.matching import ops_named, under
from memprof.graph.phases import BACKWARD
from memprof.graph.unused import Unused
from memprof.graph.workspaces import workspaces
from memprof.inference import Ledger
from memprof.predict.axes import Batch
from memprof.predict.modules import Modules
from memprof.predict.step.requests import requested_bytes
from memprof.predict.step.unsaved import last_readers, let_go_at
from memprof.predict.step.variables import Variables
from memprof.semantics.marks import KEY_VALUE_CACHE
from memprof.semantics.operators import BATCH_NORMS, CONVOLUTIONS, JOINS
from memprof.trace import NONE, Category, Ints, Mask, pick
from memprof.trace.columns import greatest, group_ids, marked, total


class Facts:
    """Masks and columns are over the rows of a whole run's ledger."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger

    def of_rows(self, column: Mask) -> Mask:
        """A mask over the trace's allocations, which the inferred rows follow."""
        return np.append(column, np.zeros(len(self.ledger.rows) - len(column), bool))

    @cached_property
    def requested(self) -> Ints:
        return requested_bytes(self.ledger, self.is_workspace)

    @cached_property
    def batch(self) -> Batch:
        return Batch(self.ledger, self.requested, self.is_workspace)

    @cached_property
    def modules(self) -> Modules:
        return Modules(self.ledger)

    @cached_property
    def unused(self) -> Unused:
        return Unused(self.ledger.structure)

    @cached_property
    def saves(self) -> Saves:
        """What forward passes saved, with the engine's event for a node."""
        run = self.ledger.structure
        saves = run.saves.take(run.lives.phase[run.saves.allocation] != BACKWARD)
        return saves.replace(node=pick(run.autograd.node, saves.node))

    @property
    def has_outlines(self) -> bool:
        return bool((self.ledger.trace.frames.outline >= 0).any())

    @cached_property
    def let_go_at(self) -> tuple[Ints, Ints]:
        return let_go_at(self.ledger, self._variables)

    @cached_property
    def maybe_gathered(self) -> Mask:
        """What a list may hold for longer than any variable was seen to."""
        found = np.array(list(self._variables.maybe_gathered), np.int64)
        return marked(found, len(self.ledger.rows))

    @cached_property
    def _variables(self) -> Variables:
        return Variables(self.ledger.structure, last_readers(self.ledger))

    @cached_property
    def is_cache(self) -> Mask:
        trace = self.ledger.trace
        made_at = pick(trace.ops.frame, self.ledger.rows.maker)
        return pick(under(trace, KEY_VALUE_CACHE), made_at, False)

    @cached_property
    def is_convolutions_scratch(self) -> Mask:
        ledger = self.ledger
        convolves = pick(ops_named(ledger.trace, CONVOLUTIONS), ledger.rows.maker, False)
        return convolves & self.of_rows(ledger.structure.lives.is_scratch)

    @cached_property
    def gathers_statistics(self) -> Mask:
        """For each operator: a batch norm in training."""
        trace = self.ledger.trace
        writes = marked(trace.uses.op[trace.uses.writes > 0], len(trace.ops))
        return ops_named(trace, BATCH_NORMS) & writes

    @cached_property
    def changes_state(self) -> Mask:
        """For each operator: it writes to a buffer or a weight, as spectral norm does, or adds to a
        cache that was not empty. A batch norm's bookkeeping does not count."""
        ledger, ops, uses = self.ledger, self.ledger.trace.ops, self.ledger.trace.uses
        is_state = ledger.labelled(Category.BUFFER, Category.PARAMETER)[uses.allocation]
        writes = marked(uses.op[is_state & (uses.writes > 0)], len(ops))
        writes &= ~np.isin(ops.call, ops.call[self.gathers_statistics])
        extends = marked(
            ledger.rows.maker[self.is_cache & (self.cached_original == NONE)], len(ops)
        )
        return writes | (extends & ops_named(ledger.trace, JOINS))

    @cached_property
    def cached_original(self) -> Ints:
        """For each row that an empty cache made, what it is a copy of."""
        rows, trace = self.ledger.rows, self.ledger.trace
        uses, count = trace.uses, len(trace.ops)
        parts = uses.take(rows.maker[uses.allocation] != uses.op)  # autocast mentions each again
        parts = parts.take(group_ids(parts.op, parts.allocation)[1])
        is_first = ops_named(trace, JOINS) & (total(parts.op, 1, count) == 1)
        given = np.where(is_first, greatest(parts.op, parts.allocation, count), NONE)
        return np.where(self.is_cache, pick(given, rows.maker), NONE)

    @cached_property
    def is_workspace(self) -> Mask:
        return self.of_rows(workspaces(self.ledger.structure))
