"""Pairs each parameter with its gradients and its optimizer state."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from memprof.graph.accumulation import Leaf
from memprof.graph.flow import id_of
from memprof.graph.run_index import RunIndex
from memprof.graph.updates import Updates
from memprof.inference.labels import Labels
from memprof.trace import NONE, Category, Ints, Mask, Table, pick
from memprof.trace.columns import group_ids, mask_of
from memprof.trace.shapes import view_bytes

Shares = dict[int, dict[int, int]]  # for each storage, the bytes that belong to each parameter


@dataclass(frozen=True, eq=False)
class Pairs(Table):
    parameter: Ints
    other: Ints  # a gradient, or optimizer state
    bytes: Ints  # the parameter's share, if several parameters share the storage


def find_pairs(run: RunIndex, labels: Labels) -> Pairs:
    """Live objects report pairs only for one moment, and only for listed weights. The graph shows
    the rest. Each kind of evidence pairs only what the stronger kinds before it left unpaired."""
    weights = labels.of(Category.PARAMETER)
    others = labels.of(Category.GRADIENT, Category.OPTIMIZER_STATE)
    reported = _reported(run, weights, others)
    owner = np.where(weights, np.arange(len(weights)), NONE)
    owner[reported.other] = reported.parameter
    unpaired = others & (owner == NONE)
    if not unpaired.any() or not run.has_tensor_ids:
        return reported

    leaves, updates = run.leaves(weights), Updates(run)
    stacked = _views_of_one_gradient(run, leaves, unpaired)
    leaves = [leaf for leaf in leaves if id_of(leaf.accumulation.gradient) not in stacked]
    owner = _by_autograd(owner, [leaf for leaf in leaves if leaf.is_unambiguous])
    owner = _by_optimizer(owner, updates, unpaired & run.usage.in_update)
    shares = _slices(owner, updates, unpaired & updates.is_sliced & (owner == NONE)) | stacked
    shared = Pairs.from_rows(
        [(weight, each, size) for each, own in shares.items() for weight, size in own.items()]
    )
    owner = _by_autograd(owner, leaves)

    other = np.flatnonzero(unpaired & (owner != NONE) & ~mask_of(shared.other, len(owner)))
    return reported.concat(shared, Pairs(owner[other], other, run.trace.allocations.bytes[other]))


def _reported(run: RunIndex, weights: Mask, others: Mask) -> Pairs:
    roles = run.trace.roles
    roles = roles.take(pick(weights, roles.owner, False) & others[roles.allocation])
    _, distinct = group_ids(roles.allocation, roles.owner)
    roles = roles.take(distinct)
    is_shared = np.bincount(roles.allocation)[roles.allocation] > 1  # as a bucket of DDP is
    share = view_bytes(run.strings, roles.shape, roles.dtype)
    whole = run.trace.allocations.bytes[roles.allocation]
    return Pairs(roles.owner, roles.allocation, np.where(is_shared, share, whole))


def _by_autograd(owner: Ints, leaves: list[Leaf]) -> Ints:
    """A gradient belongs to the leaf whose AccumulateGrad stores it."""
    found = np.full(len(owner), NONE)
    for leaf in leaves:
        found[id_of(leaf.accumulation.gradient)] = id_of(leaf.tensor)
    return np.where(owner == NONE, found, owner)


def _by_optimizer(owner: Ints, updates: Updates, wanted: Mask) -> Ints:
    """A tensor belongs to the parameter whose update uses it. A tensor that the updates of several
    parameters use belongs to none."""
    found, stops = owner.copy(), (owner != NONE) | updates.is_sliced
    is_searched = stops.copy()
    for start in np.flatnonzero(wanted & ~stops).tolist():
        if not is_searched[start]:
            met = np.array([start, *updates.search(start, stops)])
            is_searched[met] = True
            if len(parameters := set(owner[met].tolist()) - {NONE}) == 1:
                found[met[~stops[met]]] = parameters.pop()
    return found


def _views_of_one_gradient(run: RunIndex, leaves: list[Leaf], wanted: Mask) -> Shares:
    """Weights that were stacked or concatenated get views of one gradient."""
    found: Shares = defaultdict(dict)
    for weight, stored, _ in leaves:
        if wanted[id_of(stored.gradient)]:
            size = run.trace.allocations.bytes[id_of(weight)]
            found[id_of(stored.gradient)][id_of(weight)] = int(size)
    whole = run.trace.allocations.bytes
    return {
        each: own for each, own in found.items() if len(own) > 1 and max(own.values()) < whole[each]
    }


def _slices(owner: Ints, updates: Updates, sliced: Mask) -> Shares:
    """If parameters share a storage, each one owns the slice that its update uses."""
    found: Shares = defaultdict(dict)
    for allocation in np.flatnonzero(sliced).tolist():
        for group in updates.groups(allocation):
            for parameter in set(owner[group.allocations].tolist()) - {NONE}:
                found[allocation][parameter] = group.bytes
    return found
