"""Pairs each parameter with its gradients and its optimizer state."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from memprof.graph.accumulation import Leaves
from memprof.graph.run_index import RunIndex
from memprof.graph.updates import Updates
from memprof.inference.labels import Labels
from memprof.trace import NONE, Category, Ints, Mask, Table, pick
from memprof.trace.columns import group_ids, join, mask_of, scatter_max, scatter_min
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
    leaves = leaves.take(~np.isin(leaves.gradient, list(stacked)))
    owner = _by_autograd(owner, leaves.take(leaves.is_unambiguous > 0))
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


def _by_autograd(owner: Ints, leaves: Leaves) -> Ints:
    """A gradient belongs to the leaf whose AccumulateGrad stores it."""
    last = scatter_max(leaves.gradient, np.arange(len(leaves)), len(owner))
    found = pick(leaves.allocation, last)
    return np.where(owner == NONE, found, owner)


def _by_optimizer(owner: Ints, updates: Updates, wanted: Mask) -> Ints:
    """A tensor belongs to the parameter whose update uses it. A tensor that the updates of several
    parameters use belongs to none."""
    count, excluded = len(owner), (owner != NONE) | updates.is_sliced
    component, of_row = updates.components(excluded)
    parameter = owner[updates.allocation]
    known = of_row[parameter != NONE], parameter[parameter != NONE]
    lowest, highest = scatter_min(*known, count), scatter_max(*known, count)
    is_paired = (lowest == highest) & mask_of(component[wanted], count)
    return np.where(is_paired[component] & ~excluded, lowest[component], owner)


def _views_of_one_gradient(run: RunIndex, leaves: Leaves, wanted: Mask) -> Shares:
    """Weights that were stacked or concatenated get views of one gradient."""
    found: Shares = defaultdict(dict)
    size, leaves = run.trace.allocations.bytes, leaves.take(wanted[leaves.gradient])
    for gradient, weight in zip(leaves.gradient.tolist(), leaves.allocation.tolist(), strict=True):
        found[gradient][weight] = int(size[weight])
    return {
        each: own for each, own in found.items() if len(own) > 1 and max(own.values()) < size[each]
    }


def _slices(owner: Ints, updates: Updates, sliced: Mask) -> Shares:
    """If parameters share a storage, each one owns the slice that its update uses."""
    found: Shares = defaultdict(dict)
    parameter = owner[updates.allocation]
    views, owned = np.flatnonzero(sliced[updates.allocation]), np.flatnonzero(parameter != NONE)
    view, partner = join(updates.group[views], updates.group[owned])
    columns = updates.allocation[views[view]], parameter[owned[partner]], updates.bytes[views[view]]
    for allocation, weight, size in np.column_stack(columns).tolist():
        found[allocation][weight] = size
    return found
