"""Pairing each parameter with its gradients and its optimizer state."""

from dataclasses import dataclass
from math import prod

import numpy as np

from memprof.categories.facts import Facts
from memprof.graph.phases import OPTIMIZER
from memprof.trace import NONE, Category, Ints, Mask, RecordScope, Table, pick
from memprof.trace.columns import greatest, group_ids, join, least, marked, rank_in_group
from memprof.trace.shapes import parse_shape, view_bytes


@dataclass(frozen=True, eq=False)
class Pairs(Table):
    parameter: Ints
    other: Ints  # a gradient, or optimizer state
    bytes: Ints  # the parameter's share, where a storage serves several


def pair_up(facts: Facts) -> Pairs:
    """By what was stated, then by what the optimizer used together, then by AccumulateGrad."""
    is_weight = facts.labelled(Category.PARAMETER)
    is_other = facts.labelled(Category.GRADIENT, Category.OPTIMIZER_STATE)
    roles = facts.trace.roles
    roles = roles.take(pick(is_weight, roles.owner, False) & is_other[roles.allocation])
    roles = roles.take(group_ids(roles.allocation, roles.owner)[1])
    size = facts.blocks.bytes[roles.allocation]
    is_shared = np.bincount(roles.allocation)[roles.allocation] > 1
    view = view_bytes(facts.strings, roles.shape, roles.dtype)
    stated = Pairs(roles.owner, roles.allocation, np.where(is_shared, view, size))

    owner = np.where(is_weight, np.arange(facts.count), NONE)
    owner[stated.other] = stated.parameter
    _spread_through_optimizer(facts, owner, is_other)
    parameters, gradients = leaf_owners(facts, is_weight)
    unpaired = (owner[gradients] == NONE) & is_other[gradients]
    owner[gradients[unpaired]] = parameters[unpaired]
    _spread_through_optimizer(facts, owner, is_other)
    found = np.flatnonzero(is_other & (owner >= 0) & ~marked(stated.other, facts.count))
    return stated.concat(Pairs(owner[found], found, facts.blocks.bytes[found]))


def leaf_owners(facts: Facts, candidates: Mask) -> tuple[Ints, Ints]:
    """The leaf and the gradient of each AccumulateGrad. The leaf is an input of the forward
    operator whose node ran just before, and has the gradient's shape."""
    uses, autograd = facts.uses, facts.autograd
    is_given = autograd.accumulates & (facts.ops.record_scope == RecordScope.BACKWARD_FUNCTION)
    rows = np.flatnonzero(is_given[uses.op] & (autograd.forward[uses.op] >= 0))
    # Leaves of one shape, such as a norm's weight and bias, get gradients in argument order.
    rows = rows[np.argsort(uses.allocation[rows], kind="stable")]
    node, forward = autograd.node[uses.op[rows]], autograd.forward[uses.op[rows]]
    offered = np.flatnonzero(candidates[uses.allocation] & marked(forward, len(facts.ops))[uses.op])
    # A layer that is given a transposed view has the same elements, but not the same shape.
    elements = facts.strings.map(uses.shape, lambda text: prod(parse_shape(text)))
    key, _ = group_ids(np.append(forward, uses.op[offered]), elements[np.append(rows, offered)])
    rank = np.append(rank_in_group(key[: len(rows)]), rank_in_group(key[len(rows) :]))
    key, _ = group_ids(key, rank)
    asked, answer = join(key[: len(rows)], key[len(rows) :])

    # Where a gradient exists, the incoming one is added to it; a badly laid out one is copied.
    writes = np.flatnonzero(autograd.accumulates[uses.op] & (uses.writes > 0))
    added_to = greatest(autograd.node[uses.op[writes]], uses.allocation[writes], len(facts.ops))
    made = np.flatnonzero(facts.made_by(autograd.accumulates) & ~facts.is_op_scratch)
    copy = greatest(autograd.node[facts.blocks.op[made]], made, len(facts.ops))
    kept = np.where(added_to[node] >= 0, added_to[node], copy[node])
    kept = np.where(kept >= 0, kept, uses.allocation[rows])
    return uses.allocation[offered[answer]], kept[asked]


def _spread_through_optimizer(facts: Facts, owner: Ints, is_other: Mask) -> None:
    """Tensors of one shape at the same index of one operator's lists belong to one parameter."""
    uses = facts.uses
    rows = np.flatnonzero(
        (facts.phases.of_op == OPTIMIZER)[uses.op] & (is_other | (owner >= 0))[uses.allocation]
    )
    if (owner[uses.allocation[rows]] >= 0).all():
        return
    stepping = np.flatnonzero((facts.phases.of_op == OPTIMIZER)[uses.op])
    index = np.zeros(len(uses), np.int64)
    index[stepping] = rank_in_group(uses.op[stepping] * 64 + uses.position[stepping])
    group, first = group_ids(uses.op[rows], index[rows], uses.shape[rows])
    block = uses.allocation[rows]
    for _ in range(3):  # Adam needs three hops: weight, first moment, gradient, second moment
        known = owner[block] >= 0
        shared = least(group[known], owner[block[known]], len(first))[group]
        learns = ~known & (shared >= 0)
        owner[block[learns]] = shared[learns]
