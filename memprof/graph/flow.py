"""The data-flow graph, and the queries that labelling and the findings put to it.

A node is an operator (its row in the trace), a tensor version (its row in `Versions`), or the
backward node of a forward operator that never ran. The edges are:

    operator -made-> tensor -read-> operator -written-> the tensor's next version
    tensor -saved-> backward node
    forward operator -grad_fn-> backward node -runs-> an operator inside it
    backward node -feeds-> AccumulateGrad

The edges are stored as columns, which answer questions about an operator's own inputs and results.
What depends on what is searched in a networkx graph of the operators, with an edge wherever one
reads the result of another. `digraph.py` adds the tensors as nodes, for the paths that explain a
label.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat

import networkx as nx
import numpy as np

from memprof.graph.bulk import Builder
from memprof.trace import Ints, Mask, Table, pick
from memprof.trace.columns import mask_of
from memprof.trace.gc_pause import gc_paused


@dataclass(frozen=True, eq=False)
class Versions(Table):
    """A row for each tensor version, sorted by allocation and then by time."""

    allocation: Ints
    number: Ints  # how many operators have written to the tensor
    producer: Ints  # the operator that made or wrote this version, or NONE


@dataclass(frozen=True, eq=False)
class Reads(Table):
    """The `read` edges, in the order of the trace's uses. An operator that is given a tensor twice
    has two rows."""

    use: Ints
    version: Ints
    allocation: Ints
    producer: Ints  # of that version, or NONE
    reader: Ints


@dataclass(frozen=True, eq=False)
class Saves(Table):
    """The `saved` edges."""

    version: Ints
    allocation: Ints
    node: Ints  # the backward node that needs it, or NONE if that never ran
    forward: Ints  # the node's forward operator, or NONE if that was not recorded


@dataclass(frozen=True, eq=False)
class Edges(Table):
    """Edges from one operator to a later one."""

    tail: Ints
    head: Ints


@dataclass(frozen=True, eq=False)
class FlowGraph:
    """A mask is over the trace's operators or over its allocations. A trace without tensor ids has
    an empty graph."""

    op_count: int
    allocation_count: int
    versions: Versions
    reads: Reads
    saves: Saves
    grad_fn: Edges
    runs: Edges
    feeds: Edges

    def readers_of(self, allocations: Mask) -> Mask:
        return mask_of(self.reads.reader[allocations[self.reads.allocation]], self.op_count)

    def inputs_of(self, ops: Mask) -> Mask:
        return mask_of(self.reads.allocation[ops[self.reads.reader]], self.allocation_count)

    def results_of(self, ops: Mask) -> Mask:
        versions = self.versions
        is_made = (versions.number == 0) & pick(ops, versions.producer, False)
        return mask_of(versions.allocation[is_made], self.allocation_count)

    def dependents(self, allocations: Mask, within: Mask | bool = True) -> Mask:
        """Selects the operators in `within` that read `allocations`, directly or through other
        operators in `within`."""
        return self.downstream(self.readers_of(allocations) & within, within)

    def downstream(self, ops: Mask, within: Mask | bool = True) -> Mask:
        """Selects `ops`, and every operator that depends on them through operators in `within`."""
        return self._reach(ops, within, self._operators.successors.__getitem__)

    def upstream(self, ops: Mask, within: Mask | bool = True) -> Mask:
        """Selects `ops`, and every operator that they depend on through operators in `within`."""
        return self._reach(ops, within, self._operators.predecessors.__getitem__)

    def gradient_sources(self, ops: Mask, within: Mask) -> Mask:
        """Like `upstream`, but an operator also depends on the backward node that runs it, whose
        kernels may read the incoming gradients without an operator."""
        producers = self._operators.predecessors
        node = dict(zip(self.runs.head.tolist(), self.runs.tail.tolist(), strict=True))
        return self._reach(ops, within, lambda op: (*producers[op], node.get(op, op)))

    def producers_of(self, op: int, allocations: Mask) -> list[int]:
        """Returns the operators that made or last wrote the inputs of `op` among `allocations`, in
        the order of its arguments."""
        producers = self.reads.producer[self._reads_of(self._by_reader.rows(op), allocations)]
        return list(producers[producers >= 0].tolist())

    def consumers_of(self, op: int, allocations: Mask) -> list[int]:
        """Returns the operators that read the results of `op` among `allocations`."""
        rows = self._reads_of(self._by_producer.rows(op), allocations)
        return list(self.reads.reader[rows].tolist())

    def other_readers(self, op: int, allocations: Mask) -> list[int]:
        """Returns the operators that read the same version as `op` of any of `allocations`."""
        versions = self.reads.version[self._reads_of(self._by_reader.rows(op), allocations)]
        readers = (self.reads.reader[self._by_version.rows(each)] for each in versions.tolist())
        return [each for own in readers for each in own.tolist() if each != op]

    @cached_property
    def _operators(self) -> Builder:
        reads, builder = self.reads.take(self.reads.producer >= 0), Builder()
        with gc_paused():
            builder.add_nodes(range(self.op_count), repeat({}))
            builder.add_edges(reads.producer, reads.reader, [{}] * len(reads))
        return builder

    def search(self, sources: list[int], neighbours: Callable[[int], Iterable[int]]) -> list[int]:
        """Returns the operators that a breadth-first search from `sources` finds, in order."""

        # networkx searches from one source, so the first is given the neighbours of all.
        def onward(op: int) -> Iterable[int]:
            is_first = op == sources[0]
            return chain.from_iterable(map(neighbours, sources)) if is_first else neighbours(op)

        edges = nx.generic_bfs_edges(self._operators.graph, sources[0], onward)
        return [op for _, op in edges]

    def _reach(self, ops: Mask, within: Mask | bool, step: Callable[[int], Iterable[int]]) -> Mask:
        if not (sources := np.flatnonzero(ops).tolist()):
            return ops
        may_enter = (within & ~ops).tolist().__getitem__
        found = self.search(sources, lambda op: filter(may_enter, step(op)))
        return ops | mask_of(np.array(found, np.int64), self.op_count)

    def _reads_of(self, rows: Ints, allocations: Mask) -> Ints:
        found: Ints = rows[allocations[self.reads.allocation[rows]]]
        return found

    @cached_property
    def _by_reader(self) -> "_Index":
        return _Index(self.reads.reader)

    @cached_property
    def _by_producer(self) -> "_Index":
        return _Index(self.reads.producer)

    @cached_property
    def _by_version(self) -> "_Index":
        return _Index(self.reads.version)


class _Index:
    """Finds the rows in which a column has a value."""

    def __init__(self, column: Ints) -> None:
        self._order = np.argsort(column, kind="stable")
        self._values = column[self._order]

    def rows(self, value: int) -> Ints:
        return self._order[self._values.searchsorted(value) : self._values.searchsorted(value + 1)]
