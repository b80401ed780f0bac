"""Building the data-flow graph from a trace."""

from itertools import repeat

import networkx as nx
import numpy as np

from memprof.graph.autograd import Autograd
from memprof.graph.bulk import Builder, each
from memprof.graph.flow import (
    FEEDS,
    GRAD_FN,
    MADE,
    READ,
    RUNS,
    SAVED,
    WRITTEN,
    FlowGraph,
    UnexecutedNode,
)
from memprof.graph.lifetimes import Lifetimes
from memprof.graph.nested import Nested
from memprof.graph.phases import Phases
from memprof.graph.saving import saved_by_unrun, taken_by_backward
from memprof.graph.versions import Versions
from memprof.trace import Evidence, Ints, Trace, pick
from memprof.trace.columns import mask_of
from memprof.trace.names import tensor_keys


def wire(
    trace: Trace, autograd: Autograd, phases: Phases, nested: Nested, lifetimes: Lifetimes
) -> FlowGraph:
    if not trace.has(Evidence.TENSORS):
        return FlowGraph(
            Builder(), [], np.zeros(len(trace.allocations) + 1, np.int64), len(trace.ops)
        )
    wiring = _Wiring(trace)
    wiring.add_results()
    wiring.add_uses(*taken_by_backward(trace, autograd, phases, nested, lifetimes), autograd)
    wiring.add_backward(autograd, nested)
    wiring.add_unrun(*saved_by_unrun(trace, autograd, lifetimes, wiring.flow))
    nx.freeze(wiring.flow.graph)
    return wiring.flow


def connect(builder: Builder, tails: Ints, heads: Ints, *kinds: str) -> None:
    """Edges of one kind share their attributes, which would otherwise be most of the graph."""
    builder.add_edges(tails, heads, [dict.fromkeys(kinds, True)] * len(tails))


class _Wiring:
    """Operators come first among the nodes, so that an operator's position is its row."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._versions, self._builder = trace, Versions(trace), Builder()
        allocations, versions = trace.allocations, self._versions
        ids, devices = np.arange(len(allocations)), trace.strings.decode(allocations.device)
        keys = tensor_keys(allocations.tensor, allocations.address, ids, devices)
        tensors = list(zip(each(keys, versions.allocation), versions.number.tolist(), strict=True))
        self._builder.add_nodes(list(range(len(trace.ops))), repeat({}))
        self._first_tensor = self._builder.add_nodes(tensors, repeat({}))
        firsts = versions.allocation.searchsorted(np.arange(len(allocations) + 1))
        self.flow = FlowGraph(self._builder, tensors, firsts, len(trace.ops))

    def add_results(self) -> None:
        versions = self._versions
        for kind, chosen in ((MADE, versions.number == 0), (WRITTEN, versions.number > 0)):
            own = np.flatnonzero(chosen & (versions.producer >= 0))
            connect(self._builder, versions.producer[own], self._first_tensor + own, kind)

    def add_uses(self, saved: Ints, taker: Ints, autograd: Autograd) -> None:
        """A backward node may be given a tensor that is saved for it too: one edge says both."""
        uses, versions, count = self._trace.uses, self._versions, max(len(self._trace.ops), 1)
        found = versions.before(uses.allocation, uses.op)
        is_read = versions.producer[found] < uses.op  # not made inside the operator that uses it
        reads = found[is_read] * count + uses.op[is_read]
        saves = versions.before(saved, taker) * count + autograd.function[taker]
        both = saves[np.isin(saves, reads)]
        for pairs, kinds in ((reads, [READ]), (saves, [SAVED]), (both, [READ, SAVED])):
            version, op = np.divmod(pairs, count)
            connect(self._builder, self._first_tensor + version, op, *kinds)

    def add_backward(self, autograd: Autograd, nested: Nested) -> None:
        function, rows = autograd.function, np.arange(len(autograd.function))
        nodes = np.flatnonzero(function == rows)
        self.flow.backward_nodes += nodes.tolist()
        undoing = nodes[(autograd.forward[nodes] >= 0) & ~autograd.accumulates[nodes]]
        connect(self._builder, autograd.forward[undoing], undoing, GRAD_FN)
        fed = nodes[autograd.feeder[nodes] >= 0]
        connect(self._builder, pick(function, autograd.feeder[fed]), fed, FEEDS)
        # A hook that runs ahead of the node, or a recomputation, makes what the node is given.
        is_work = (function >= 0) & (function < rows) & ~nested.recomputes
        inner = np.flatnonzero(is_work & mask_of(self._versions.producer, len(rows)))
        connect(self._builder, function[inner], inner, RUNS)

    def add_unrun(self, saved: Ints, forward: Ints, finder: Ints) -> None:
        ops, node = np.unique(forward, return_inverse=True)
        nodes = list(map(UnexecutedNode, ops.tolist()))
        self.flow.backward_nodes += nodes
        first = self._builder.add_nodes(nodes, repeat({}))
        connect(self._builder, ops, first + np.arange(len(ops)), GRAD_FN)
        version = self._versions.before(saved, finder)
        connect(self._builder, self._first_tensor + version, first + node, SAVED)
