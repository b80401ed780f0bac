"""The chain in the data-flow graph that justifies an allocation's category."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from memprof.graph.digraph import (
    FEEDS,
    GRAD_FN,
    MADE,
    READ,
    RUNS,
    SAVED,
    WRITTEN,
    Node,
    UnexecutedNode,
    id_of,
)
from memprof.graph.phases import OPTIMIZER
from memprof.graph.updates import Updates
from memprof.inference import AllocationTable
from memprof.semantics.autograd import short_name
from memprof.trace import Category, Mask, TensorKey
from memprof.trace.columns import mask_of

_LINKS = {
    SAVED: "saved for",
    READ: "read by",
    MADE: "makes",
    WRITTEN: "writes",
    GRAD_FN: "has grad_fn",
    RUNS: "runs",
    FEEDS: "feeds",
}


@dataclass(frozen=True)
class Step:
    """One element of a path: a tensor, or an operator or backward node if `key` is None."""

    link: str | None  # how the previous element leads to this one
    name: str
    key: TensorKey | None = None
    version: int | None = None
    category: str | None = None
    module: str | None = None
    source: str | None = None


def path_to(table: AllocationTable, allocation: int) -> list[Step]:
    """Returns the path for an allocation, by memprof's own labels for the whole run. It is empty
    for an allocation that is not in the graph."""
    if not table.run_index.has_tensor_ids or allocation >= len(table.trace.allocations):
        return []
    table = replace(table, rows=table.recorded)
    nodes = _PathFinder(table).of(allocation)
    links = [None, *(_link(table, *pair) for pair in pairwise(nodes))]
    return [_step(table, link, node) for link, node in zip(links, nodes, strict=True)]


class _PathFinder:
    def __init__(self, table: AllocationTable) -> None:
        self._table, self._run, self._graph = table, table.run_index, table.run_index.digraph
        self._weights = self._table.labelled(Category.PARAMETER)

    def of(self, allocation: int) -> list[Node]:
        by_category: dict[str | None, list[Callable[[int], list[Node]]]] = {
            Category.GRADIENT: [self._through_autograd, self._through_update, self._from_live_scan],
            Category.OPTIMIZER_STATE: [self._through_update, self._from_live_scan],
            Category.PARAMETER: [self._to_gradient],
            Category.ACTIVATION: [self._from_source],
            Category.INPUT: [self._to_model],
            Category.BUFFER: [self._to_model],
        }
        category = self._table.strings.text(self._table.rows.category[allocation])
        chains = (find(allocation) for find in by_category.get(category, ()))
        return next(filter(None, chains), None) or self._maker_and_first_use(allocation)

    def _through_autograd(self, gradient: int) -> list[Node]:
        """Returns the path from the weight, through the operator that used it, to the
        AccumulateGrad that stores the gradient."""
        stored, pairs = self._run.accumulations, self._table.pairs
        for row in np.flatnonzero((stored.gradient == gradient) & (stored.forward >= 0)).tolist():
            forward = int(stored.forward[row])
            for owner in pairs.parameter[pairs.other == gradient].tolist():
                for weight in self._graph.before(forward, READ):
                    if id_of(weight) == owner:
                        return [weight, forward, *self._to_accumulate_grad(row)]
        return []

    def _to_accumulate_grad(self, row: int) -> list[Node]:
        """Returns the path to a row of the accumulations. It starts at the backward node that
        computed the gradient, in preference to a view's node, which only passes it on."""
        graph, stored = self._graph, self._run.accumulations
        incoming = graph.tensors[stored.incoming_version[row]]
        gradient = graph.tensors[stored.gradient_version[row]]
        chain: list[Node] = [int(stored.feeder[row])]
        for op in graph.predecessors[incoming]:
            for node in graph.before(op, RUNS):
                if int(stored.forward[row]) in graph.before(node, GRAD_FN):
                    chain = [node, op, incoming]
        chain.append(int(stored.node[row]))
        if gradient != incoming:
            return [*chain, *graph.predecessors[gradient], gradient]
        return chain if incoming in chain else [*chain, gradient]

    def _to_gradient(self, weight: int) -> list[Node]:
        pairs, gradients = self._table.pairs, self._table.labelled(Category.GRADIENT)
        own = pairs.other[(pairs.parameter == weight) & gradients[pairs.other]]
        made = own[~self._run.lifetimes.is_preexisting[own]]
        return next(filter(None, map(self._through_autograd, [*made[:1], *own[:1]])), [])

    def _through_update(self, allocation: int) -> list[Node]:
        """Returns the path through the operators of the optimizer's step to the weight that they
        write."""
        pairs, graph = self._table.pairs, self._graph
        owners = mask_of(pairs.parameter[pairs.other == allocation], len(self._weights))
        if not owners.any():
            return []
        updates = Updates(self._run)
        component, of_row = updates.components(excluded=self._weights)
        is_related = mask_of(updates.allocation[of_row == component[allocation]], len(owners))
        is_update = self._run.phases.of_op == OPTIMIZER
        first, *later = graph.versions(allocation)

        def onward(node: Node) -> Iterable[Node]:
            if isinstance(node, int):
                return (each for each in graph.outputs_of(node) if is_related[id_of(each)])
            ops = [op for op in graph.after(node, READ) if is_update[op]]
            return [*later, *ops] if node == first else ops  # any version may be the nearest

        chain = _route(first, graph.search(first, onward), self._is_among(owners))
        return chain[1:] if chain and chain[1] in later else chain

    def _from_live_scan(self, allocation: int) -> list[Node]:
        """Returns just the weight and the allocation, which no operator connects but a live object
        listed together."""
        pairs, versions = self._table.pairs, self._graph.versions
        owners = pairs.parameter[pairs.other == allocation].tolist()
        return [versions(owners[0])[0], versions(allocation)[0]] if owners else []

    def _from_source(self, activation: int) -> list[Node]:
        """Returns the path from the nearest input, buffer or weight to the activation, and on to
        the node that saved it."""
        graph, versions = self._graph, self._graph.versions(activation)
        saved = [[each, node] for each in versions for node in graph.after(each, SAVED)]
        tensor, *node = saved[0] if saved else versions[:1]
        sources = self._table.labelled(Category.INPUT, Category.BUFFER, Category.PARAMETER)

        def earlier(node: Node) -> Iterable[Node]:
            return graph.before(node, READ) if isinstance(node, int) else graph.predecessors[node]

        chain = _route(tensor, graph.search(tensor, earlier), self._is_among(sources))[::-1]
        return [*(chain or [*graph.predecessors[tensor], tensor]), *node] if chain or node else []

    def _to_model(self, data: int) -> list[Node]:
        """Returns the path from `data` to the first operator that depends on a weight."""
        graph = self._graph
        model = self._run.flow.dependents(self._weights, self._run.phases.forward_or_other())

        def later(node: Node) -> Iterable[Node]:
            return graph.outputs_of(node) if isinstance(node, int) else graph.after(node, READ)

        def is_model(node: Node) -> bool:
            return isinstance(node, int) and bool(model[node])

        start = graph.versions(data)[0]
        return _route(start, graph.search(start, later), is_model)

    def _maker_and_first_use(self, allocation: int) -> list[Node]:
        """Returns the allocation between its producer and its first consumer."""
        graph = self._graph
        chain: list[Node] = [graph.versions(allocation)[0]]
        chain += graph.after(chain[0], READ)[:1]
        for kind in (MADE, RUNS, GRAD_FN):
            chain = [*graph.before(chain[0], kind), *chain]
        return chain

    @staticmethod
    def _is_among(allocations: Mask) -> Callable[[Any], bool]:
        return lambda node: type(node) is tuple and bool(allocations[id_of(node)])


def _route(
    start: Any, search: Iterable[tuple[Any, Any]], is_goal: Callable[[Any], bool]
) -> list[Any]:
    """Returns the route from `start` to the first goal that `search` reaches, or an empty list."""
    parents = {}
    for near, far in search:
        parents[far] = near
        if is_goal(far):
            route = [far]
            while route[-1] != start:
                route.append(parents[route[-1]])
            return route[::-1]
    return []


def _link(table: AllocationTable, before: Node, node: Node) -> str:
    graph = table.run_index.digraph.graph
    if graph.has_edge(before, node):
        return next(label for kind, label in _LINKS.items() if kind in graph.edges[before, node])
    return "keeps" if graph.has_edge(node, before) else "owns"


def _step(table: AllocationTable, link: str | None, node: Node) -> Step:
    text, places, names = table.strings.text, table.run_index.places, table.trace.ops.name
    if isinstance(node, UnexecutedNode):
        return Step(link, f"the backward of {text(names[node.forward])}, which never ran")
    if isinstance(node, int):
        module, source = text(places.op_module[node]), text(places.op_source[node])
        return Step(link, short_name(text(names[node]) or ""), module=module, source=source)
    (key, version), rows = node, table.rows
    row = key.allocation_id
    return Step(link, text(rows.name[row]) or f"#{row}", key, version, text(rows.category[row]))
