"""The data-flow graph, and the questions that are put to it.

A node is an operator (its row in the trace), a tensor version `(TensorKey, version)`, or the
backward node of a forward operator that never ran (`UnexecutedNode`). The edges are:

    operator -made-> tensor -read-> operator -written-> the tensor's next version
    tensor -saved-> backward node
    forward operator -undone-> backward node -runs-> an operator inside it
    backward node -feeds-> AccumulateGrad
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any, NamedTuple

import networkx as nx
import numpy as np

from memprof.graph.bulk import Builder
from memprof.trace import NONE, Ints, Mask, Table, TensorKey
from memprof.trace.columns import mask_of

MADE, READ, WRITTEN, SAVED = "made", "read", "written", "saved"
GRAD_FN, RUNS, FEEDS = "grad_fn", "runs", "feeds"


class UnexecutedNode(NamedTuple):
    forward: int


Tensor = tuple[TensorKey, int]
Node = int | Tensor | UnexecutedNode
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
    ids the graph is empty, and is not to be asked."""

    def __init__(self, builder: Builder, tensors: list[Tensor], firsts: Ints, op_count: int):
        """`tensors` are by allocation, and `firsts` says where each starts, and the last ends."""
        self.graph, self.tensors = builder.graph, tensors
        # The graph's own dictionaries of neighbours. Its views take five times as long to read.
        self.successors: Neighbours = builder.successors
        self.predecessors: Neighbours = builder.predecessors
        self.backward_nodes: list[int | UnexecutedNode] = []
        self._answers: dict[tuple[bytes, ...], Mask] = {}
        self._firsts, self._op_count = firsts, op_count
        self._allocation = np.repeat(np.arange(len(firsts) - 1), np.diff(firsts))

    def after(self, node: Node, kind: str) -> list[Any]:
        return [other for other, edge in self.successors[node].items() if kind in edge]

    def before(self, node: Node, kind: str) -> list[Any]:
        return [other for other, edge in self.predecessors[node].items() if kind in edge]

    def producers_of(self, op: int, tensors: Callable[[Tensor], bool] = bool) -> list[int]:
        """The operators that made or last wrote what `op` reads, or those of it that are chosen."""
        before = self.predecessors
        read = [each for each, edge in before[op].items() if READ in edge and tensors(each)]
        return [producer for each in read for producer in before[each]]

    def versions(self, allocation: int) -> list[Tensor]:
        return self.tensors[self._firsts[allocation] : self._firsts[allocation + 1]]

    def readers_of(self, allocations: Mask) -> Mask:
        after, tensors = self.successors, self.tensors
        chosen = np.flatnonzero(allocations[self._allocation]).tolist()
        ops = [op for at in chosen for op, edge in after[tensors[at]].items() if READ in edge]
        return mask_of(np.array(ops, np.int64), self._op_count)

    def inputs_of(self, ops: Mask) -> Mask:
        return self._tensors_beside(ops, self.predecessors, READ)

    def results_of(self, ops: Mask) -> Mask:
        return self._tensors_beside(ops, self.successors, MADE)

    def dependents(self, allocations: Mask, within: Mask | bool = True) -> Mask:
        """The operators that read these, or anything computed from them by those `within`."""
        question = tuple(np.packbits(mask).tobytes() for mask in (allocations, within))
        if question not in self._answers:  # several passes ask what depends on the weights
            self._answers[question] = self.downstream(self.readers_of(allocations) & within, within)
            self._answers[question].setflags(write=False)
        return self._answers[question]

    def downstream(self, ops: Mask, within: Mask | bool = True) -> Mask:
        """`ops`, and every operator that depends on one of them through those `within`."""
        return self._reach(ops, within, self._consumers)

    def upstream(self, ops: Mask, within: Mask | bool = True) -> Mask:
        """`ops`, and every operator that one of them depends on through those `within`."""
        return self._reach(ops, within, self.producers_of)

    def passings(self) -> tuple[Ints, Ints, Ints]:
        """Each time that a tensor goes from one operator to another: the first operator, the
        second, and the tensor's position in `tensors`."""
        after = list(map(self.successors.__getitem__, self.tensors))
        producer = [next(iter(self.predecessors[tensor]), NONE) for tensor in self.tensors]
        tensor = np.repeat(np.arange(len(after)), np.fromiter(map(len, after), np.int64))
        is_read = [READ in edge for edges in after for edge in edges.values()]
        reader = np.fromiter(compress(chain.from_iterable(after), is_read), np.int64)
        tensor = tensor[np.array(is_read, bool)]
        giver = np.array(producer, np.int64)[tensor]
        return giver[giver >= 0], reader[giver >= 0], tensor[giver >= 0]

    def saves(self) -> Saves:
        """What backward will need."""
        before, rows = self.predecessors, []
        for node in self.backward_nodes:
            saved = [tensor for tensor, edge in before[node].items() if SAVED in edge]
            if saved:
                forward = next(iter(self.before(node, GRAD_FN)), NONE)
                row = NONE if isinstance(node, UnexecutedNode) else node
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

    def _reach(self, ops: Mask, within: Mask | bool, step: Callable[[int], list[int]]) -> Mask:
        sources = np.flatnonzero(ops).tolist()
        if not sources:
            return ops
        is_never_freed = (within & ~ops).tolist()

        # networkx searches from one source, so the first is taken to lead to the others.
        def neighbours(op: int) -> Iterable[int]:
            onward = filter(is_never_freed.__getitem__, step(op))
            return chain(sources, onward) if op == sources[0] else onward

        found = [op for _, op in self.search(sources[0], neighbours)]
        return ops | mask_of(np.array(found, np.int64), self._op_count)

    def _tensors_beside(self, ops: Mask, neighbours: Neighbours, kind: str) -> Mask:
        found = [
            tensor[0].allocation_id
            for op in np.flatnonzero(ops).tolist()
            for tensor, edge in neighbours[op].items()
            if kind in edge
        ]
        return mask_of(np.array(found, np.int64), len(self._firsts) - 1)
