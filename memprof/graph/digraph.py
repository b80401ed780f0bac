"""The data-flow graph as a frozen `networkx.DiGraph`, for the paths that explain a label.

It has the edges that `flow.py` lists. A node is an operator (its row in the trace), a tensor
version `(TensorKey, version)`, or an `UnexecutedNode`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import repeat
from typing import Any, NamedTuple

import networkx as nx
import numpy as np

from memprof.graph.bulk import Builder, take_items
from memprof.graph.flow import FlowGraph, Versions
from memprof.trace import NONE, Ints, TensorKey, Trace, progress
from memprof.trace.columns import mask_of
from memprof.trace.gc_pause import gc_paused
from memprof.trace.names import tensor_keys

MADE, READ, WRITTEN, SAVED = "made", "read", "written", "saved"
GRAD_FN, RUNS, FEEDS = "grad_fn", "runs", "feeds"
_MANY_OPERATORS = 400_000  # from which building it can take seconds


class UnexecutedNode(NamedTuple):
    """The backward node of a forward operator, if no backward pass ran it."""

    forward: int


Tensor = tuple[TensorKey, int]
Node = int | Tensor | UnexecutedNode
Neighbours = Mapping[Any, Mapping[Any, Mapping[str, bool]]]


def id_of(tensor: Tensor) -> int:
    return tensor[0].allocation_id


def tensors_of(trace: Trace, versions: Versions) -> list[Tensor]:
    """Returns each version as a node. The versions of one allocation share its key."""
    is_wanted = mask_of(versions.allocation, len(trace.allocations))
    ids, made = np.flatnonzero(is_wanted), trace.allocations
    devices = trace.strings.decode(made.device[ids])
    keys = tensor_keys(made.tensor[ids], made.address[ids], ids, devices)
    position = (np.cumsum(is_wanted) - 1)[versions.allocation]
    return list(zip(take_items(keys, position), versions.number.tolist(), strict=True))


class FlowDiGraph:
    def __init__(self, trace: Trace, flow: FlowGraph) -> None:
        progress.report("building the graph", is_slow=flow.op_count >= _MANY_OPERATORS)
        with gc_paused():
            self.tensors = tensors_of(trace, flow.versions)
            builder = _build(flow, self.tensors)
        self.graph = nx.freeze(builder.graph)
        # The graph's own dictionaries of neighbours. Its views take five times as long to read.
        self.successors: Neighbours = builder.successors
        self.predecessors: Neighbours = builder.predecessors
        self._firsts = flow.versions.allocation.searchsorted(np.arange(flow.allocation_count + 1))

    def after(self, node: Node, kind: str) -> list[Any]:
        return [other for other, edge in self.successors[node].items() if kind in edge]

    def before(self, node: Node, kind: str) -> list[Any]:
        return [other for other, edge in self.predecessors[node].items() if kind in edge]

    def outputs_of(self, op: int) -> list[Tensor]:
        """Returns the versions that an operator made or wrote."""
        return self.after(op, MADE) + self.after(op, WRITTEN)

    def versions(self, allocation: int) -> list[Tensor]:
        return self.tensors[self._firsts[allocation] : self._firsts[allocation + 1]]

    def search(self, source: Any, neighbours: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
        """Yields the edges of a breadth-first search from `source`, along what `neighbours`
        returns."""
        return nx.generic_bfs_edges(self.graph, source, neighbours)


def _build(flow: FlowGraph, tensors: list[Tensor]) -> Builder:
    builder, versions, reads, saves = Builder(), flow.versions, flow.reads, flow.saves
    is_unexecuted = saves.node == NONE
    forward, unexecuted = np.unique(saves.forward[is_unexecuted], return_inverse=True)
    # Operators come first, so that an operator's position among the nodes is its row.
    builder.add_nodes(range(flow.op_count), repeat({}))
    first_tensor = builder.add_nodes(tensors, repeat({}))
    first_unexecuted = builder.add_nodes(list(map(UnexecutedNode, forward.tolist())), repeat({}))

    def connect(tails: Ints, heads: Ints, *kinds: str) -> None:
        """The edges share their attributes, which would otherwise be most of the graph's memory."""
        builder.add_edges(tails, heads, [dict.fromkeys(kinds, True)] * len(tails))

    for kind, chosen in ((MADE, versions.number == 0), (WRITTEN, versions.number > 0)):
        own = np.flatnonzero(chosen & (versions.producer >= 0))
        connect(versions.producer[own], first_tensor + own, kind)
    connect(first_tensor + reads.version, reads.reader, READ)
    executed = saves.take(~is_unexecuted)
    connect(first_tensor + executed.version, executed.node, SAVED)
    # A backward node's input may also be saved for it. One edge then has both kinds.
    read_pairs = reads.version * flow.op_count + reads.reader
    both = executed.take(np.isin(executed.version * flow.op_count + executed.node, read_pairs))
    connect(first_tensor + both.version, both.node, READ, SAVED)
    for kind, edges in ((GRAD_FN, flow.grad_fn), (FEEDS, flow.feeds), (RUNS, flow.runs)):
        connect(edges.tail, edges.head, kind)
    connect(forward, first_unexecuted + np.arange(len(forward)), GRAD_FN)
    connect(first_tensor + saves.version[is_unexecuted], first_unexecuted + unexecuted, SAVED)
    return builder
