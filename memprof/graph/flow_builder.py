"""Builds the data-flow graph from a trace."""

import numpy as np

from memprof.graph.autograd import Autograd
from memprof.graph.flow import Edges, FlowGraph, Reads, Saves, Versions
from memprof.graph.lifetimes import Lifetimes
from memprof.graph.matching import ops_named
from memprof.graph.nested import Nested
from memprof.graph.phases import Phases
from memprof.graph.saved_tensors import saved_for_unexecuted_nodes, used_by_backward
from memprof.semantics.operators import WRAP_FOREIGN_MEMORY
from memprof.trace import NONE, Evidence, Ints, Origin, Trace, pick
from memprof.trace.columns import distinct, group_ids, mask_of, rank_in_group


def build_flow_graph(
    trace: Trace, autograd: Autograd, phases: Phases, nested: Nested, lifetimes: Lifetimes
) -> FlowGraph:
    counts = len(trace.ops), len(trace.allocations)
    if not trace.has(Evidence.TENSORS):
        return FlowGraph(*counts, Versions.of(), Reads.of(), Saves.of(), *[Edges.of()] * 3)
    writes = _Writes(trace)
    versions = writes.versions(_makers(trace))
    reads = _reads(trace, writes, versions)

    saved, user = used_by_backward(trace, autograd, phases, nested, lifetimes)
    node, version = _distinct_pairs(autograd.function[user], writes.version_at(saved, user))
    executed = Saves(version, versions.allocation[version], node, autograd.forward[node])
    saved, forward, user = saved_for_unexecuted_nodes(trace, autograd, lifetimes, reads)
    forward, version = _distinct_pairs(forward, writes.version_at(saved, user))
    unexecuted = Saves.of(version=version, allocation=versions.allocation[version], forward=forward)
    saves = executed.concat(unexecuted)
    return FlowGraph(*counts, versions, reads, saves, *_backward_edges(autograd, nested, versions))


class _Writes:
    """The in-place writes, sorted by allocation and then by operator."""

    def __init__(self, trace: Trace) -> None:
        uses, self._op_count = trace.uses, max(len(trace.ops), 1)
        is_write = uses.writes > 0
        self._keys = distinct(self._key(uses.allocation[is_write], uses.op[is_write]))

    def versions(self, makers: Ints) -> Versions:
        written, writer = np.divmod(self._keys, self._op_count)
        allocation = np.append(np.arange(len(makers)), written)
        order = np.argsort(allocation, kind="stable")
        allocation = allocation[order]
        return Versions(allocation, rank_in_group(allocation), np.append(makers, writer)[order])

    def version_at(self, allocation: Ints, op: Ints) -> Ints:
        """Returns the version that each operator reads. So `x.add_(x)` reads the earlier one
        twice."""
        # Each earlier allocation has a row, and so has each earlier write.
        return allocation + np.searchsorted(self._keys, self._key(allocation, op))

    def _key(self, allocation: Ints, op: Ints) -> Ints:
        return allocation * self._op_count + op


def _makers(trace: Trace) -> Ints:
    """Returns the operator that created each allocation, or NONE. The trace lists memory from NumPy
    or another thread under the first operator that used it, which did not create it."""
    allocations = trace.allocations
    is_wrapped = pick(ops_named(trace, WRAP_FOREIGN_MEMORY), allocations.op, False)
    return np.where((allocations.origin == Origin.REPORTED) | is_wrapped, allocations.op, NONE)


def _reads(trace: Trace, writes: _Writes, versions: Versions) -> Reads:
    """A use is a read, unless the tensor was made inside the operator that uses it."""
    uses = trace.uses
    version = writes.version_at(uses.allocation, uses.op)
    producer = versions.producer[version]
    every_use = Reads(np.arange(len(uses)), version, uses.allocation, producer, uses.op)
    return every_use.take(producer < uses.op)


def _distinct_pairs(op: Ints, version: Ints) -> tuple[Ints, Ints]:
    """Returns each pair once, in the given order."""
    first = np.sort(group_ids(op, version)[1])
    return op[first], version[first]


def _backward_edges(
    autograd: Autograd, nested: Nested, versions: Versions
) -> tuple[Edges, Edges, Edges]:
    """Returns the `grad_fn`, `runs` and `feeds` edges."""
    function, rows = autograd.function, np.arange(len(autograd.function))
    nodes = np.flatnonzero(function == rows)
    with_forward = nodes[(autograd.forward[nodes] >= 0) & ~autograd.accumulates[nodes]]
    # A hook that runs before the node, or a recomputation, creates the node's inputs.
    is_work = (function >= 0) & (function < rows) & ~nested.recomputes
    inner = np.flatnonzero(is_work & mask_of(versions.producer, len(rows)))
    fed = nodes[autograd.feeder[nodes] >= 0]
    return (
        Edges(autograd.forward[with_forward], with_forward),
        Edges(function[inner], inner),
        Edges(function[autograd.feeder[fed]], fed),
    )
