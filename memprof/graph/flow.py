"""The data-flow graph: operators, joined by the tensor versions that they pass on."""

from collections.abc import Callable, Iterator

import networkx as nx
import numpy as np

from memprof.trace import NONE, Ints, Mask, Trace
from memprof.trace.columns import marked, run_starts


class DataFlow:
    """A tensor's version is the number of operators that have written to it since it was made.

    `version` and `producer` are columns over the trace's uses. A node of `graph` is a row of the
    trace's operators, and since an edge leads to a later row, there are no cycles.
    """

    def __init__(self, trace: Trace) -> None:
        uses, self._op_count = trace.uses, len(trace.ops)
        # Within one operator, reads come first: `x.add_(x)` reads the old version twice.
        order = np.lexsort((uses.writes, uses.op, uses.allocation))
        block, op = uses.allocation[order], uses.op[order]
        position = np.arange(len(order))
        block_start = np.maximum.accumulate(position * run_starts(block))
        op_start = np.maximum.accumulate(position * run_starts(block, op))
        writes = (uses.writes[order] > 0) & np.append(run_starts(block, op)[1:], True)[: len(op)]
        written = np.cumsum(writes) - writes
        last_write = np.append(NONE, np.maximum.accumulate(np.where(writes, position, NONE)))
        writer = last_write[op_start]
        self.version, self.producer = np.empty((2, len(order)), np.int64)
        self.version[order] = written[op_start] - written[block_start]
        self.producer[order] = np.where(
            writer >= block_start, op[writer], trace.allocations.op[block]
        )
        self.producer[self.producer >= uses.op] = NONE  # made inside the operator that uses it

        flows = self.producer >= 0
        edges = np.unique(self.producer[flows] * self._op_count + uses.op[flows])
        self._tails, self._heads = np.divmod(edges, max(self._op_count, 1))
        self.graph: nx.DiGraph[int] = nx.DiGraph()
        if len(uses):
            is_node = marked(np.append(uses.op, trace.allocations.op), self._op_count)
            self.graph.add_nodes_from(np.flatnonzero(is_node).tolist())
            self.graph.add_edges_from(zip(self._tails.tolist(), self._heads.tolist(), strict=True))

    def downstream(self, ops: Mask, within: Mask | None = None) -> Mask:
        """`ops`, and every operator that depends on one of them through those `within`."""
        return self._reach(self.graph.successors, self._tails, self._heads, ops, within)

    def upstream(self, ops: Mask, within: Mask | None = None) -> Mask:
        """`ops`, and every operator that one of them depends on through those `within`."""
        return self._reach(self.graph.predecessors, self._heads, self._tails, ops, within)

    def _reach(
        self,
        neighbours: Callable[[int], Iterator[int]],
        near: Ints,
        far: Ints,
        ops: Mask,
        within: Mask | None,
    ) -> Mask:
        """One search from many sources."""
        is_open = ~ops if within is None else within & ~ops
        found = np.unique(far[ops[near] & is_open[far]])
        unvisited, queue = (is_open & ~marked(found, len(ops))).tolist(), found.tolist()
        for node in queue:
            for other in neighbours(node):
                if unvisited[other]:
                    unvisited[other] = False
                    queue.append(other)
        return ops | marked(np.array(queue, np.int64), len(ops))
