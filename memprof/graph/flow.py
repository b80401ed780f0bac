"""The data-flow graph, and the questions that are put to it.

A node is an operator (its row in the trace), a tensor version `(TensorKey, version)`, or the
backward node of a forward operator that never ran (`Unrun`). Edges point forward in time:

    operator -made-> tensor -read-> operator -written-> the tensor's next version
    tensor -saved-> backward node
    forward operator -undone-> backward node -runs-> an operator inside it
    backward node -feeds-> AccumulateGrad
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any, NamedTuple

import networkx as nx
import numpy as np

from memprof.trace import NONE, Ints, Mask, Table, TensorKey
from memprof.trace.columns import marked

MADE, READ, WRITTEN, SAVED = "made", "read", "written", "saved"
UNDONE, RUNS, FEEDS = "undone", "runs", "feeds"


class Unrun(NamedTuple):
    forward: int


Tensor = tuple[TensorKey, int]
Node = int | Tensor | Unrun
Neighbours = Mapping[Any, Mapping[Any, Mapping[str, bool]]]


def id_of(tensor: Tensor) -> int:
    return tensor[0].allocation_id


@dataclass(frozen=True, eq=False)
class Saves(Table):
    allocation: Ints
    node: Ints  # the backward node that needs it, or NONE if that never ran
    forward: Ints  # the operator that the node undoes, or NONE if that was not recorded


class FlowGraph:
    """Questions take and give masks over the trace's operators or its allocations. Without tensor
    ids the graph is empty, and so is every answer."""

    def __init__(self, op_count: int, allocation_count: int, tensors: list[Tensor], ops: Ints):
        self.graph: nx.DiGraph[Node] = nx.DiGraph()
        self.tensors = tensors
        self._op_count, self._allocation_count = op_count, allocation_count
        self._allocation = np.array([key.allocation_id for key, _ in tensors], np.int64)
        self._is_node = marked(ops, op_count)
        self.backward_nodes: list[int | Unrun] = []
        self.add_nodes(chain(np.flatnonzero(self._is_node).tolist(), tensors))

    def connect(self, edges: Iterable[tuple[Node, Node]], *kinds: str) -> None:
        """Edges of one kind share their attributes, which would otherwise be most of the graph."""
        attributes = vars(self.graph)
        attributes["edge_attr_dict_factory"] = repeat(dict.fromkeys(kinds, True)).__next__
        self.graph.add_edges_from(edges)
        del attributes["edge_attr_dict_factory"]

    def add_nodes(self, nodes: Iterable[Node]) -> None:
        attributes = vars(self.graph)
        attributes["node_attr_dict_factory"] = repeat({}).__next__
        self.graph.add_nodes_from(nodes)
        del attributes["node_attr_dict_factory"]
        # The graph's own dictionaries of neighbours. Its views take five times as long to read.
        self.successors: Neighbours = dict(self.graph.adjacency())
        self.predecessors: Neighbours = dict(self.graph.reverse(copy=False).adjacency())

    def after(self, node: Node, *kinds: str) -> list[Any]:
        return _along(self.successors.get(node, {}), kinds)

    def before(self, node: Node, *kinds: str) -> list[Any]:
        return _along(self.predecessors.get(node, {}), kinds)

    def versions(self, allocation: int) -> list[Tensor]:
        first, stop = self._allocation.searchsorted((allocation, allocation + 1))
        return self.tensors[first:stop]

    def readers_of(self, allocations: Mask) -> Mask:
        after, tensors = self.successors, self.tensors
        chosen = np.flatnonzero(allocations[self._allocation]).tolist()
        ops = [op for at in chosen for op, edge in after[tensors[at]].items() if READ in edge]
        return marked(np.array(ops, np.int64), self._op_count)

    def inputs_of(self, ops: Mask) -> Mask:
        return self._tensors_beside(ops, self.predecessors, READ)

    def results_of(self, ops: Mask) -> Mask:
        return self._tensors_beside(ops, self.successors, MADE)

    def dependents(self, allocations: Mask, within: Mask | None = None) -> Mask:
        """The operators that read these, or anything computed from them by those `within`."""
        readers = self.readers_of(allocations)
        return self.downstream(readers if within is None else readers & within, within)

    def downstream(self, ops: Mask, within: Mask | None = None) -> Mask:
        """`ops`, and every operator that depends on one of them through those `within`."""
        return self._reach(ops, within, self._consumers)

    def upstream(self, ops: Mask, within: Mask | None = None) -> Mask:
        """`ops`, and every operator that one of them depends on through those `within`."""
        return self._reach(ops, within, self._producers)

    def saves(self) -> Saves:
        """What backward will need."""
        before, rows = self.predecessors, []
        for node in self.backward_nodes:
            saved = [tensor for tensor, edge in before[node].items() if SAVED in edge]
            if saved:
                forward = next(iter(self.before(node, UNDONE)), NONE)
                row = NONE if isinstance(node, Unrun) else node
                rows += [(key.allocation_id, row, forward) for key, _ in saved]
        return Saves.from_rows(rows)

    def search(self, source: Any, neighbours: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
        """The edges of a breadth-first search, as pairs, along what `neighbours` picks."""
        return nx.generic_bfs_edges(self.graph, source, neighbours)

    def _consumers(self, op: int) -> list[int]:
        after = self.successors
        return [
            reader
            for result in after[op]
            if type(result) is tuple
            for reader, edge in after[result].items()
            if READ in edge
        ]

    def _producers(self, op: int) -> list[int]:
        before = self.predecessors
        return [
            each for given, edge in before[op].items() if READ in edge for each in before[given]
        ]

    def _reach(self, ops: Mask, within: Mask | None, step: Callable[[int], list[int]]) -> Mask:
        sources = np.flatnonzero(ops & self._is_node).tolist()
        if not sources:
            return ops
        is_open = (~ops if within is None else within & ~ops).tolist()

        # networkx searches from one source, so the first is taken to lead to the others.
        def neighbours(op: int) -> Iterable[int]:
            onward = filter(is_open.__getitem__, step(op))
            return chain(sources, onward) if op == sources[0] else onward

        found = [op for _, op in self.search(sources[0], neighbours)]
        return ops | marked(np.array(found, np.int64), self._op_count)

    def _tensors_beside(self, ops: Mask, neighbours: Neighbours, kind: str) -> Mask:
        found = [
            tensor[0].allocation_id
            for op in np.flatnonzero(ops & self._is_node).tolist()
            for tensor, edge in neighbours[op].items()
            if kind in edge
        ]
        return marked(np.array(found, np.int64), self._allocation_count)


def _along(edges: Mapping[Any, Mapping[str, bool]], kinds: tuple[str, ...]) -> list[Any]:
    return [node for node, edge in edges.items() if not edge.keys().isdisjoint(kinds)]
