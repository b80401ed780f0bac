"""Resolves each reference to a tensor to its allocation.

An address and a time identify an allocation. The profiler's own ids do not: on the CPU it misses
the free of a preexisting allocation, and gives the next allocation at that address the same ids.
"""

import networkx as nx
import numpy as np

from memprof.readers.live.tensors import TensorReferences
from memprof.trace import BEFORE, NEVER, NONE, Allocations, Ints, Mask, Origin, pick
from memprof.trace.columns import group_ids, mask_of, scatter_max, scatter_min
from memprof.trace.nesting import latest


def allocation_at(allocations: Allocations, address: Ints, time: Ints) -> Ints:
    """The allocation that was alive at each address and time."""
    found = latest(allocations.address, allocations.start, address, time)
    return np.where(pick(allocations.end, found, BEFORE) >= time, found, NONE)


def add_counted(allocations: Allocations, counted: Allocations, on_cpu: Mask) -> Allocations:
    """Returns `allocations` with the `counted` ones of a live-tensor scan, without duplicates."""
    existing = np.flatnonzero(allocations.start == BEFORE)
    duplicate = pick(
        existing, allocation_at(allocations.take(existing), counted.address, counted.start)
    )
    size, origin = allocations.bytes.copy(), allocations.origin.copy()
    # A CPU free can carry the size of an earlier allocation there, from an earlier profile.
    corrected = (duplicate >= 0) & (on_cpu | (pick(origin, duplicate) == Origin.SEEN))
    size[duplicate[corrected]] = counted.bytes[corrected]
    origin[duplicate[corrected]] = Origin.COUNTED
    return allocations.replace(bytes=size, origin=origin).concat(counted.take(duplicate == NONE))


def resolve(
    allocations: Allocations, references: TensorReferences, wraps: Mask, cpu: int
) -> tuple[Allocations, Ints]:
    """Adds the allocations that no memory event reports, and returns each reference's allocation.

    `wraps` marks the references by `aten::lift_fresh`, which is how `torch.from_numpy` appears.
    """
    found = allocation_at(allocations, references.address, references.time)
    seen = scatter_max(found, references.extent, len(allocations), 0)
    stale = (
        (allocations.start == BEFORE)
        & (allocations.device == cpu)
        & (allocations.origin == Origin.REPORTED)
    )
    allocations = allocations.replace(
        bytes=np.where(stale & (seen > 0), seen, allocations.bytes),
        tensor=np.maximum(
            allocations.tensor, scatter_max(found, references.tensor, len(allocations))
        ),
    )

    rows = np.flatnonzero((found == NONE) & (references.extent > 0))
    rest, wraps = references.take(rows), wraps[rows]
    earlier = latest(allocations.address, allocations.start, rest.address, rest.time)
    wrapper = latest(rest.address[wraps], rest.time[wraps], rest.address, rest.time)
    group, first = group_ids(rest.address, earlier, wrapper)
    is_foreign = (earlier[first] >= 0) | (wrapper[first] >= 0)
    count = len(first)
    found[rows] = len(allocations) + group
    unreported = Allocations.of(
        device=rest.device[first],
        bytes=scatter_max(group, rest.extent, count),
        start=np.where(is_foreign, scatter_min(group, rest.time, count), BEFORE),
        end=NEVER,
        address=rest.address[first],
        tensor=scatter_max(group, rest.tensor, count),
        origin=np.where(is_foreign, Origin.FOREIGN, Origin.SEEN),
        op=np.where(is_foreign, rest.op[first], NONE),
    )
    return allocations.concat(unreported), found


def tensor_ids(
    allocations: Allocations, references: TensorReferences, found: Ints, is_tensor: Mask
) -> Ints:
    """The profiler's tensor ids, split where it merged unrelated tensors.

    Two allocations are one tensor if one tensor object was seen on both, or if one replaced the
    other in a resize.
    """
    ids = allocations.tensor.copy()
    shared = (ids >= 0) & (pick(np.bincount(ids[ids >= 0]), ids, 0) > 1)
    rows = np.flatnonzero(pick(shared, found, False) & (references.impl != 0))
    group, first = group_ids(ids[found[rows]], references.impl[rows])
    links: nx.Graph[int] = nx.Graph()
    for one, other in (
        (found[rows], found[rows[first[group]]]),
        _resizes(allocations, references, found),
    ):
        links.add_edges_from(
            zip(one[one != other].tolist(), other[one != other].tolist(), strict=True)
        )
    leader = np.arange(len(allocations))
    for component in nx.connected_components(links):
        leader[list(component)] = min(component)

    ids = scatter_max(leader, ids, len(allocations))[leader]
    keeps = mask_of(scatter_min(ids, leader, int(ids.max(initial=0)) + 1), len(allocations))
    renumbered = ~keeps[leader] & (
        (ids >= 0) | mask_of(leader[is_tensor], len(allocations))[leader]
    )
    fresh = np.unique(leader[renumbered], return_inverse=True)[1]
    ids[renumbered] = ids.max(initial=NONE) + 1 + fresh
    return ids


def _resizes(
    allocations: Allocations, references: TensorReferences, found: Ints
) -> tuple[Ints, Ints]:
    """Returns the old and the new allocation of each resize.

    A resize allocates, copies and frees, with no other allocation in between. It appears as an
    operator that frees what it writes to, or as two allocations with the same id.
    """
    existing = np.flatnonzero(allocations.end < NEVER)
    new = latest(
        allocations.device,
        allocations.start,
        allocations.device[existing],
        allocations.end[existing],
    )
    frees = (references.writes > 0) & (pick(allocations.free_op, found) == references.op)
    same_id = (allocations.tensor[existing] >= 0) & (
        allocations.tensor[existing] == allocations.tensor[new]
    )
    is_resize = mask_of(found[frees], len(allocations))[existing] | same_id
    is_resize &= (allocations.op[new] == allocations.free_op[existing]) & (
        allocations.end[new] > allocations.end[existing]
    )
    is_resize &= allocations.start[new] > BEFORE
    return existing[is_resize], new[is_resize]
