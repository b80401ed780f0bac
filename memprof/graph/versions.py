"""Numbering the versions of tensors. A version counts the operators that have written to one."""

import numpy as np

from memprof.graph.matching import ops_named
from memprof.semantics.operators import WRAP_FOREIGN_MEMORY
from memprof.trace import NONE, Ints, Origin, Trace, pick
from memprof.trace.columns import rank_in_group


class Versions:
    """A row for each version, by allocation and then in time."""

    def __init__(self, trace: Trace) -> None:
        uses, count = trace.uses, len(trace.allocations)
        self._op_count = max(len(trace.ops), 1)
        writes = uses.writes > 0
        self._writes = np.unique(self._ordered(uses.allocation[writes], uses.op[writes]))
        written, writer = np.divmod(self._writes, self._op_count)
        order = np.argsort(np.append(np.arange(count), written), kind="stable")
        self.allocation = np.append(np.arange(count), written)[order]
        self.producer = np.append(_makers(trace), writer)[order]
        self.number = rank_in_group(self.allocation)

    def before(self, allocation: Ints, op: Ints) -> Ints:
        """The version that each operator finds. So `x.add_(x)` reads the old one twice."""
        # Each earlier allocation has a row, and so has each earlier write.
        return allocation + np.searchsorted(self._writes, self._ordered(allocation, op))

    def _ordered(self, allocation: Ints, op: Ints) -> Ints:
        return allocation * self._op_count + op


def _makers(trace: Trace) -> Ints:
    """Memory from NumPy or another thread is filed under the first operator that was given it."""
    allocations = trace.allocations
    is_wrapped = pick(ops_named(trace, WRAP_FOREIGN_MEMORY), allocations.op, False)
    return np.where((allocations.origin == Origin.REPORTED) | is_wrapped, allocations.op, NONE)
