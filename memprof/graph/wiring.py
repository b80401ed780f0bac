"""Building the data-flow graph from a trace."""

from typing import TypeVar

import networkx as nx
import numpy as np

from memprof.graph.autograd import Autograd
from memprof.graph.flow import (
    FEEDS,
    MADE,
    READ,
    RUNS,
    SAVED,
    UNDONE,
    WRITTEN,
    FlowGraph,
    Node,
    Tensor,
    Unrun,
)
from memprof.graph.lives import Lives
from memprof.graph.nested import Nested
from memprof.graph.phases import Phases
from memprof.graph.saving import saved_by_unrun, taken_by_backward
from memprof.graph.versions import Versions
from memprof.trace import Evidence, Ints, Trace, pick
from memprof.trace.columns import marked
from memprof.trace.names import tensor_keys

T = TypeVar("T")


def wire(
    trace: Trace, autograd: Autograd, phases: Phases, nested: Nested, lives: Lives
) -> FlowGraph:
    allocations, uses, count = trace.allocations, trace.uses, len(trace.ops)
    if Evidence.TENSORS not in trace.evidence:
        return FlowGraph(count, len(allocations), [], np.zeros(0, np.int64))
    versions = Versions(trace)
    devices = trace.strings.decode(allocations.device)
    keys = tensor_keys(allocations.tensor, allocations.address, np.arange(len(devices)), devices)
    tensors = list(zip(_each(keys, versions.allocation), versions.number.tolist(), strict=True))
    nodes = np.flatnonzero(autograd.function == np.arange(count))
    ops = np.concatenate([uses.op, allocations.op, nodes, autograd.forward[nodes]])
    flow = FlowGraph(count, len(allocations), tensors, ops)
    rows = list(range(count))  # edges share these, and make no integers of their own

    for kind, chosen in ((MADE, versions.number == 0), (WRITTEN, versions.number > 0)):
        own = np.flatnonzero(chosen & (versions.producer >= 0))
        flow.connect(
            zip(_each(rows, versions.producer[own]), _each(tensors, own), strict=True), kind
        )

    found = versions.before(uses.allocation, uses.op)
    is_read = versions.producer[found] < uses.op  # and not made inside the operator that uses it
    reads = np.unique(found[is_read] * count + uses.op[is_read])
    allocation, taker = taken_by_backward(trace, autograd, phases, nested, lives)
    saves = np.unique(versions.before(allocation, taker) * count + autograd.function[taker])
    both = np.intersect1d(reads, saves, assume_unique=True)
    for pairs, kinds in (
        (np.setdiff1d(reads, both, assume_unique=True), [READ]),
        (np.setdiff1d(saves, both, assume_unique=True), [SAVED]),
        (both, [READ, SAVED]),
    ):
        tensor, op = np.divmod(pairs, max(count, 1))
        flow.connect(zip(_each(tensors, tensor), _each(rows, op), strict=True), *kinds)

    for kind, (tail, head) in _autograd_edges(autograd, nested, versions, nodes).items():
        flow.connect(zip(_each(rows, tail), _each(rows, head), strict=True), kind)
    unrun = _add_unrun(flow, versions, *saved_by_unrun(trace, autograd, lives, flow))
    flow.backward_nodes = [*nodes.tolist(), *unrun]
    nx.freeze(flow.graph)
    return flow


def _autograd_edges(
    autograd: Autograd, nested: Nested, versions: Versions, nodes: Ints
) -> dict[str, tuple[Ints, Ints]]:
    function, count = autograd.function, len(autograd.function)
    undoing = nodes[(autograd.forward[nodes] >= 0) & ~autograd.accumulates[nodes]]
    fed = nodes[autograd.feeder[nodes] >= 0]
    # A hook that runs ahead of the node, or a recomputation, makes what the node is given.
    is_work = (function >= 0) & (function < np.arange(count)) & ~nested.recomputes
    inner = np.flatnonzero(is_work & marked(versions.producer, count))
    return {
        UNDONE: (autograd.forward[undoing], undoing),
        FEEDS: (pick(function, autograd.feeder[fed]), fed),
        RUNS: (function[inner], inner),
    }


def _add_unrun(
    flow: FlowGraph, versions: Versions, allocation: Ints, forward: Ints, is_result: Ints
) -> list[Unrun]:
    nodes = {op: Unrun(op) for op in np.unique(forward).tolist()}
    if nodes:
        flow.add_nodes(nodes.values())
    flow.connect(nodes.items(), UNDONE)
    saved: list[Tensor] = _each(flow.tensors, versions.before(allocation, forward + is_result))
    edges: list[tuple[Node, Node]] = list(
        zip(saved, map(nodes.__getitem__, forward.tolist()), strict=True)
    )
    flow.connect(edges, SAVED)
    return list(nodes.values())


def _each(items: list[T], rows: Ints) -> list[T]:
    return list(map(items.__getitem__, rows.tolist()))
