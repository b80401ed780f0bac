"""Builds networkx graphs from columns.

`add_edges_from` checks and hashes both ends of each edge several times, which is slow for a large
run. networkx documents a `DiGraph` as nested dictionaries, which a subclass may supply through its
`*_dict_factory` hooks. `Builder` supplies them, and fills them in bulk.
"""

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from operator import setitem
from typing import Any, TypeVar

import networkx as nx
import numpy as np

from memprof.trace import Ints

T = TypeVar("T")
_ByNode = dict[Any, Any]


class Builder:
    """Adds nodes and edges to `graph`. An edge refers to a node by its position among all the
    nodes that were added. Attributes are not copied, so nodes or edges may share a dictionary."""

    def __init__(self) -> None:
        self.graph, self._attributes, self.successors, self.predecessors = _empty_graph()
        self._nodes = self._after = self._before = np.empty(0, object)

    def add_nodes(self, nodes: Sequence[Hashable], attributes: Iterable[dict[str, Any]]) -> int:
        """Returns the position of the first of `nodes`."""
        first = len(self._nodes)
        after: list[dict[Any, Any]] = [{} for _ in nodes]
        before: list[dict[Any, Any]] = [{} for _ in nodes]
        self._attributes.update(zip(nodes, attributes, strict=False))
        self.successors.update(zip(nodes, after, strict=True))
        self.predecessors.update(zip(nodes, before, strict=True))
        self._nodes, self._after, self._before = (
            np.append(known, np.fromiter(new, object, len(nodes)))
            for known, new in ((self._nodes, nodes), (self._after, after), (self._before, before))
        )
        return first

    def add_edges(self, tails: Ints, heads: Ints, attributes: Sequence[dict[str, Any]]) -> None:
        for listed, near, far in ((self._after, tails, heads), (self._before, heads, tails)):
            deque(map(setitem, listed[near].flat, self._nodes[far].flat, attributes), maxlen=0)


def _empty_graph() -> tuple["nx.DiGraph[Any]", _ByNode, _ByNode, _ByNode]:
    """Returns a graph with its dictionaries of node attributes, successors and predecessors."""
    attributes: _ByNode = {}
    adjacency: list[_ByNode] = []

    def new_adjacency() -> _ByNode:
        adjacency.append({})
        return adjacency[-1]

    hooks = {
        "node_dict_factory": staticmethod(lambda: attributes),
        "adjlist_outer_dict_factory": staticmethod(new_adjacency),
    }
    graph = type("HookedDiGraph", (nx.DiGraph,), hooks)()
    graph.__class__ = nx.DiGraph  # so that its copies, views and pickles do not use the hooks
    # networkx does not document which dictionary it asks for first. One edge shows it.
    graph.add_edge("tail", "head")
    (successors,) = (by_node for by_node in adjacency if by_node["tail"])
    (predecessors,) = (by_node for by_node in adjacency if by_node["head"])
    graph.remove_nodes_from(["tail", "head"])
    return graph, attributes, successors, predecessors


def connected_components(one: Ints, other: Ints, count: int) -> Ints:
    """Returns, for each of `count` nodes, the lowest node that these undirected edges connect it
    to."""
    lowest = np.arange(count)
    for members in nx.connected_components(
        nx.Graph(zip(one.tolist(), other.tolist(), strict=True))
    ):
        lowest[list(members)] = min(members)
    return lowest


def take_items(items: list[T], rows: Ints) -> list[T]:
    return list(map(items.__getitem__, rows.tolist()))
