"""Which backward node each operator runs in, and which forward operator that node undoes."""

from dataclasses import dataclass

import numpy as np

from memprof.trace import NEVER, NONE, Ints, Mask, Ops, RecordScope, Trace, pick
from memprof.trace.columns import marked
from memprof.trace.nesting import latest, nearest

ENGINE = "autograd::engine::evaluate_function: "


@dataclass(frozen=True, eq=False)
class Autograd:
    """Columns over the operators."""

    node: Ints  # the backward node that it is, or runs in
    forward: Ints  # the operator that made that node
    accumulates: Mask  # whether that node is an AccumulateGrad
    makes_node: Mask  # whether it added to an autograd graph


def link(trace: Trace) -> Autograd:
    ops = trace.ops
    is_engine = trace.strings.where(ops.name, lambda name: name.startswith(ENGINE))
    is_function = ops.record_scope == RecordScope.BACKWARD_FUNCTION
    # Since torch 1.10 an engine event wraps each node, and also covers the frees that follow it.
    is_node = is_engine | (is_function & ~pick(is_engine, ops.parent, False))
    node = nearest(ops.parent, is_node)
    is_leaf = trace.strings.where(ops.name, lambda name: name.endswith("::AccumulateGrad"))

    numbered = np.flatnonzero((ops.sequence >= 0) & ~is_engine & ~is_function)
    nodes = np.flatnonzero(is_node & ~is_leaf)
    forward = np.full(len(ops), NONE)
    forward[nodes], advances = _makers(ops, numbered, nodes)
    # A pass that was not recorded must not be taken for one from before the gap.
    part = trace.gaps.part_at(ops.start)
    is_lost = (pick(part, forward) < part) & (pick(ops.sequence, forward) != ops.sequence)
    forward[is_lost] = NONE
    # AccumulateGrad has no number, but the engine runs it right after the node that feeds it.
    leaves = np.flatnonzero(is_node & is_leaf)
    feeder = latest(ops.thread[nodes], nodes, ops.thread[leaves], leaves)
    forward[leaves] = pick(forward[nodes], feeder)
    return Autograd(
        node=node,
        forward=pick(forward, node),
        accumulates=pick(is_leaf, node, False),
        makes_node=advances | marked(forward, len(ops)),
    )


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
