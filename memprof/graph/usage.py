"""What was recorded about each allocation: the operators that used it, and its reported roles.

Queries that follow a tensor from one operator to another belong in `FlowGraph`.
"""

import re

import numpy as np

from memprof.graph.matching import under
from memprof.graph.phases import FORWARD, OPTIMIZER, Phases
from memprof.semantics.frames import FramePattern
from memprof.trace import BEFORE, Ints, Mask, RoleSource, Trace, pick
from memprof.trace.columns import mask_of, scatter_max, scatter_min


class Usage:
    """Columns over the allocations."""

    def __init__(self, trace: Trace, phases: Phases) -> None:
        self._trace, self._uses, self._count = trace, trace.uses, len(trace.allocations)
        uses, ops, count = trace.uses, trace.ops, self._count
        self.first_use = scatter_min(uses.allocation, np.arange(len(uses)), count)
        self.first_user = pick(uses.op, self.first_use)
        self.first_shape = pick(uses.shape, self.first_use)
        self.last_user = scatter_max(uses.allocation, uses.op, count)
        last_read = scatter_max(uses.allocation, ops.end[uses.op], count, BEFORE)
        self.last_time = np.maximum(last_read, pick(ops.end, trace.allocations.op, BEFORE))
        self.is_mentioned = (self.first_use >= 0) | mask_of(trace.roles.allocation, count)
        self.in_forward = self.used_by(phases.of_op == FORWARD)
        self.in_update = self.used_by(phases.of_op == OPTIMIZER)

    def reported_as(self, role: str, *sources: RoleSource) -> Mask:
        roles = self._trace.roles
        is_reported = roles.role == self._trace.strings.find(role)
        if sources:
            is_reported &= np.isin(roles.witness, sources)
        return mask_of(roles.allocation[is_reported], self._count)

    def used_in(self, uses: Mask) -> Mask:
        return mask_of(self._uses.allocation[uses], self._count)

    def used_by(self, ops: Mask) -> Mask:
        return self.used_in(ops[self._uses.op])

    def written_by(self, ops: Mask) -> Mask:
        return self.used_in(ops[self._uses.op] & (self._uses.writes > 0))

    def made_by(self, ops: Mask) -> Mask:
        return pick(ops, self._trace.allocations.op, False)

    def first_input_of_maker(self) -> Ints:
        """Returns the first use of the operator that made each allocation, or NONE."""
        first = scatter_min(self._uses.op, np.arange(len(self._uses)), len(self._trace.ops))
        return pick(first, self._trace.allocations.op)

    def made_under(self, *codes: FramePattern) -> Mask:
        """Selects the allocations whose stack passes through any of `codes`."""
        frames = np.logical_or.reduce([under(self._trace, code) for code in codes])
        return pick(frames, self._trace.allocations.frame, False)

    def as_argument(self, pattern: re.Pattern[str]) -> Mask:
        """Selects the uses whose argument name matches `pattern`."""
        return self._trace.strings.where(self._uses.argument, pattern.match)
