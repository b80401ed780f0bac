"""Links each operator to the backward node that it runs in, and each node to its forward
operator."""

from dataclasses import dataclass

import numpy as np

from memprof.semantics.autograd import ACCUMULATE_GRAD, ENGINE
from memprof.trace import NEVER, NONE, Ints, Mask, Ops, RecordScope, Trace, pick
from memprof.trace.columns import mask_of, scatter_max, scatter_min
from memprof.trace.nesting import latest, nearest


@dataclass(frozen=True, eq=False)
class Autograd:
    """Columns over the operators."""

    node: Ints  # the operator's backward node: the engine's event, if that was recorded
    function: Ints  # that node's own event, whose inputs are the gradients
    is_engine: Mask  # whether the operator is the engine's event around a node
    is_inside: Mask  # whether it runs in a node, and is neither of those two events
    last_inside: Ints  # the last operator that runs in the same node
    forward: Ints  # the forward operator that created the node
    accumulates: Mask  # whether the node is an AccumulateGrad
    feeder: Ints  # for an AccumulateGrad, the node that computed its gradient
    makes_node: Mask  # whether the operator added a node to an autograd graph
    has_backward: Mask  # whether that node ran
    in_recomputed_call: Mask  # whether its module was called inside its backward node


def link_autograd(trace: Trace) -> Autograd:
    ops = trace.ops
    is_engine = trace.strings.where(ops.name, lambda name: name.startswith(ENGINE))
    is_function = ops.record_scope == RecordScope.BACKWARD_FUNCTION
    is_node = is_engine | (is_function & ~pick(is_engine, ops.parent, False))
    node = nearest(ops.parent, is_node)
    is_leaf = trace.strings.where(ops.name, lambda name: name.endswith(ACCUMULATE_GRAD))
    functions = np.flatnonzero(is_function & (node >= 0))
    function = pick(scatter_min(node[functions], functions, len(ops)), node)

    # If a hook runs before the node, as FSDP's does, only the node's own event may have its number.
    is_unnumbered = is_engine & (ops.sequence < 0)
    ops = ops.replace(sequence=np.where(is_unnumbered, pick(ops.sequence, function), ops.sequence))
    numbered = np.flatnonzero((ops.sequence >= 0) & ~is_engine & ~is_function)
    nodes = np.flatnonzero(is_node & ~is_leaf)
    forward = np.full(len(ops), NONE)
    is_inside = (node >= 0) & ~is_node & ~is_function
    inner = np.flatnonzero(is_inside)
    last_inside = pick(scatter_max(node[inner], inner, len(ops)), node)
    forward[nodes], advances = _forward_ops(ops, numbered, nodes)
    is_recomputed = is_inside & (pick(ops.sequence, last_inside) < 0)  # not a double backward
    is_recomputed |= is_inside & pick(mask_of(pick(node, ops.parent[nodes]), len(ops)), node, False)
    forward[nodes] = _corrected_for_recomputation(
        ops, node, is_inside, is_recomputed, numbered, nodes, forward[nodes]
    )
    # A node whose forward pass ran in a gap must not be linked to an operator before that gap.
    window = trace.gaps.window_at(ops.start)
    is_across_gap = (pick(window, forward) < window) & (pick(ops.sequence, forward) != ops.sequence)
    forward[is_across_gap] = NONE
    # AccumulateGrad has no sequence number, but it runs right after the node that feeds it.
    leaves = np.flatnonzero(is_node & is_leaf)
    feeder = np.full(len(ops), NONE)
    feeder[leaves] = pick(nodes, latest(ops.thread[nodes], nodes, ops.thread[leaves], leaves))
    forward[leaves] = pick(forward, feeder[leaves])
    has_backward = mask_of(forward, len(ops))
    call_start = pick(trace.calls.start, ops.call)
    return Autograd(
        node=node,
        function=np.where(function >= 0, function, node),
        is_engine=is_engine,
        is_inside=is_inside,
        last_inside=last_inside,
        forward=pick(forward, node),
        accumulates=pick(is_leaf, node, False),
        feeder=pick(feeder, node),
        makes_node=advances | has_backward,
        has_backward=has_backward,
        in_recomputed_call=(node >= 0) & (ops.call >= 0) & (call_start >= pick(ops.start, node)),
    )


def _corrected_for_recomputation(
    ops: Ops,
    node: Ints,
    is_inside: Mask,
    is_recomputed: Mask,
    numbered: Ints,
    nodes: Ints,
    forward: Ints,
) -> Ints:
    """Corrects `forward` for recomputation. On a GPU, backward has its own thread, whose sequence
    numbers overlap those of forward. Recomputed operators create only the nodes that a reentrant
    checkpoint runs inside its own node."""
    if not is_recomputed[numbered].any():
        return forward
    outer, _ = _forward_ops(ops, numbered[~is_recomputed[numbered]], nodes)
    nested, _ = _forward_ops(ops, numbered[is_inside[numbered]], nodes)
    found = np.where(pick(node, ops.parent[nodes]) >= 0, nested, outer)
    return np.where(found >= 0, found, forward)


def _forward_ops(ops: Ops, numbered: Ints, nodes: Ints) -> tuple[Ints, Mask]:
    """Returns the operator that created each of `nodes`, and which operators advanced the sequence
    number. Each thread numbers its nodes, and an operator records the next number as it starts. So
    node n was created by the last operator whose number was at most n."""
    maker, closest = np.full(len(nodes), NONE), np.full(len(nodes), NEVER)
    advances = np.zeros(len(ops), bool)
    wanted = ops.sequence[nodes]
    for thread in np.unique(ops.thread[numbered]).tolist():
        own = numbered[ops.thread[numbered] == thread]
        advances[own[:-1]] = np.diff(ops.sequence[own]) > 0
        own = own[np.argsort(ops.sequence[own], kind="stable")]
        found = pick(own, np.searchsorted(ops.sequence[own], wanted, "right") - 1)
        distance = wanted - ops.sequence[found]
        better = (found >= 0) & (found < nodes) & (distance < closest)
        maker[better], closest[better] = found[better], distance[better]
    return maker, advances
