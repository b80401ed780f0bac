"""Which backward node each operator runs in, and which forward operator that node undoes."""

from dataclasses import dataclass

import numpy as np

from memprof.semantics.autograd import ACCUMULATE_GRAD, ENGINE
from memprof.trace import NEVER, NONE, Ints, Mask, Ops, RecordScope, Trace, pick
from memprof.trace.columns import mask_of, scatter_max, scatter_min
from memprof.trace.nesting import latest, nearest


@dataclass(frozen=True, eq=False)
class Autograd:
    """Columns over the operators."""

    node: Ints  # the backward node that it is, or runs in: the engine's event, where there is one
    function: Ints  # that node's own event, which is given the gradients
    is_engine: Mask  # whether it is the engine's event around a node
    is_inside: Mask  # whether it is neither of the two, but runs in them
    last_inside: Ints  # the last operator that does, in the same node
    forward: Ints  # the operator that made that node
    accumulates: Mask  # whether that node is an AccumulateGrad
    feeder: Ints  # if so, the node that gave it its gradient
    makes_node: Mask  # whether it added to an autograd graph


def link(trace: Trace) -> Autograd:
    ops = trace.ops
    is_engine = trace.strings.where(ops.name, lambda name: name.startswith(ENGINE))
    is_function = ops.record_scope == RecordScope.BACKWARD_FUNCTION
    is_node = is_engine | (is_function & ~pick(is_engine, ops.parent, False))
    node = nearest(ops.parent, is_node)
    is_leaf = trace.strings.where(ops.name, lambda name: name.endswith(ACCUMULATE_GRAD))
    functions = np.flatnonzero(is_function & (node >= 0))
    function = pick(scatter_min(node[functions], functions, len(ops)), node)

    numbered = np.flatnonzero((ops.sequence >= 0) & ~is_engine & ~is_function)
    nodes = np.flatnonzero(is_node & ~is_leaf)
    forward = np.full(len(ops), NONE)
    is_inside = (node >= 0) & ~is_node & ~is_function
    inner = np.flatnonzero(is_inside)
    last_inside = pick(scatter_max(node[inner], inner, len(ops)), node)
    forward[nodes], advances = _makers(ops, numbered, nodes)
    is_rerun = is_inside & (pick(ops.sequence, last_inside) < 0)  # unlike a double backward's
    is_rerun |= is_inside & pick(mask_of(pick(node, ops.parent[nodes]), len(ops)), node, False)
    forward[nodes] = _apart_from_reruns(
        ops, node, is_inside, is_rerun, numbered, nodes, forward[nodes]
    )
    # A pass that was not recorded must not be taken for one from before the gap.
    part = trace.gaps.part_at(ops.start)
    is_lost = (pick(part, forward) < part) & (pick(ops.sequence, forward) != ops.sequence)
    forward[is_lost] = NONE
    # AccumulateGrad has no number, but the engine runs it right after the node that feeds it.
    leaves = np.flatnonzero(is_node & is_leaf)
    feeder = np.full(len(ops), NONE)
    feeder[leaves] = pick(nodes, latest(ops.thread[nodes], nodes, ops.thread[leaves], leaves))
    forward[leaves] = pick(forward, feeder[leaves])
    return Autograd(
        node=node,
        function=np.where(function >= 0, function, node),
        is_engine=is_engine,
        is_inside=is_inside,
        last_inside=last_inside,
        forward=pick(forward, node),
        accumulates=pick(is_leaf, node, False),
        feeder=pick(feeder, node),
        makes_node=advances | mask_of(forward, len(ops)),
    )


def _apart_from_reruns(
    ops: Ops,
    node: Ints,
    is_inside: Mask,
    is_rerun: Mask,
    numbered: Ints,
    nodes: Ints,
    makers: Ints,
) -> Ints:
    """On a GPU, backward has a thread of its own, whose count runs beside that of forward. What
    it recomputes makes only the nodes that a reentrant checkpoint runs inside its own."""
    if not is_rerun[numbered].any():
        return makers
    outer, _ = _makers(ops, numbered[~is_rerun[numbered]], nodes)
    nested, _ = _makers(ops, numbered[is_inside[numbered]], nodes)
    found = np.where(pick(node, ops.parent[nodes]) >= 0, nested, outer)
    return np.where(found >= 0, found, makers)


def _makers(ops: Ops, numbered: Ints, nodes: Ints) -> tuple[Ints, Mask]:
    """Each thread counts its nodes, and an operator records the count as it starts. So node n
    was made by the last operator whose count was at most n."""
    maker, gap = np.full(len(nodes), NONE), np.full(len(nodes), NEVER)
    advances = np.zeros(len(ops), bool)
    wanted = ops.sequence[nodes]
    for thread in np.unique(ops.thread[numbered]).tolist():
        own = numbered[ops.thread[numbered] == thread]
        advances[own[:-1]] = np.diff(ops.sequence[own]) > 0
        own = own[np.argsort(ops.sequence[own], kind="stable")]
        found = pick(own, np.searchsorted(ops.sequence[own], wanted, "right") - 1)
        distance = wanted - ops.sequence[found]
        better = (found >= 0) & (found < nodes) & (distance < gap)
        maker[better], gap[better] = found[better], distance[better]
    return maker, advances
