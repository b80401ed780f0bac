"""Making a networkx graph from columns.

`add_edges_from` checks and hashes both ends of each edge several times, which is slow for a large
run. A `DiGraph` is three dictionaries, which networkx lets its views and subclasses set.
"""

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from operator import setitem
from typing import Any, TypeVar

import networkx as nx

from memprof.trace import Ints

T = TypeVar("T")


class Builder:
    """A node is known by its position among all that were added. Attributes are not copied, so
    nodes or edges may share them."""

    def __init__(self) -> None:
        self.successors: dict[Any, dict[Any, Any]] = {}
        self.predecessors: dict[Any, dict[Any, Any]] = {}
        self.graph: nx.DiGraph[Any] = nx.DiGraph()
        self._attributes: dict[Any, Any] = {}
        for name, own in (
            ("_node", self._attributes),
            ("_succ", self.successors),
            ("_pred", self.predecessors),
        ):
            setattr(self.graph, name, own)
        self._nodes: list[Hashable] = []
        self._after: list[dict[Any, Any]] = []
        self._before: list[dict[Any, Any]] = []

    def add_nodes(self, nodes: Sequence[Hashable], attributes: Iterable[dict[str, Any]]) -> int:
        """Gives the position of the first."""
        first = len(self._nodes)
        self._nodes += nodes
        self._attributes.update(zip(nodes, attributes, strict=False))
        for listed, by_node in ((self._after, self.successors), (self._before, self.predecessors)):
            neighbours: list[dict[Any, Any]] = [{} for _ in nodes]
            listed += neighbours
            by_node.update(zip(nodes, neighbours, strict=True))
        return first

    def add_edges(self, tails: Ints, heads: Ints, attributes: Sequence[dict[str, Any]]) -> None:
        for listed, near, far in ((self._after, tails, heads), (self._before, heads, tails)):
            deque(map(setitem, each(listed, near), each(self._nodes, far), attributes), maxlen=0)


def each(items: list[T], rows: Ints) -> list[T]:
    return list(map(items.__getitem__, rows.tolist()))
