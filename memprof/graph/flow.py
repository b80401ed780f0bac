"""The data-flow graph as columns, and the queries that labelling and the findings put to it.

A node is an operator (its row in the trace), a tensor version (its row in `Versions`), or the
backward node of a forward operator that never ran. The edges are:

    operator -made-> tensor -read-> operator -written-> the tensor's next version
    tensor -saved-> backward node
    forward operator -grad_fn-> backward node -runs-> an operator inside it
    backward node -feeds-> AccumulateGrad

An operator reads only what earlier operators produced. So the order of the rows is a topological
order, and one pass over the edges finds everything that depends on a set of operators.

`digraph.py` has the same graph in networkx, for the paths that explain a label.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from memprof.trace import Ints, Mask, Table, pick
from memprof.trace.columns import mask_of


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
        return _reachable(ops, within, self.reads.producer, self.reads.reader)

    def upstream(self, ops: Mask, within: Mask | bool = True) -> Mask:
        """Selects `ops`, and every operator that they depend on through operators in `within`."""
        return _reachable(ops, within, self.reads.reader, self.reads.producer)

    def gradient_sources(self, ops: Mask, within: Mask) -> Mask:
        """Like `upstream`, but an operator also depends on the backward node that runs it, whose
        kernels may read the incoming gradients without an operator."""
        later = np.append(self.reads.reader, self.runs.head)
        return _reachable(ops, within, later, np.append(self.reads.producer, self.runs.tail))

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


def _reachable(ops: Mask, within: Mask | bool, source: Ints, target: Ints) -> Mask:
    """Selects `ops`, and the operators in `within` that edges from `source` to `target` lead to.
    Either all edges lead to a later operator, or all to an earlier one."""
    if not ops.any():
        return ops
    is_usable = pick(ops | within, source, False) & pick(within & ~ops, target, False)
    source, target = source[is_usable], target[is_usable]
    order = np.argsort(source * np.sign(target - source), kind="stable")
    reached = bytearray(ops.tobytes())
    for near, far in zip(source[order].tolist(), target[order].tolist(), strict=True):
        if reached[near]:
            reached[far] = True
    return np.frombuffer(reached, bool)
