"""Which allocation each mention means.

An address and a time identify a block. The profiler's own ids do not: on the CPU it misses the
free of a block from before the window, and gives the next block at that address the same ids.
"""

import networkx as nx
import numpy as np

from memprof.readers.live.tensors import Mentions
from memprof.trace import BEFORE, NEVER, NONE, Allocations, Ints, Mask, Origin, pick
from memprof.trace.columns import greatest, group_ids, least, marked
from memprof.trace.nesting import latest


def block_at(blocks: Allocations, address: Ints, time: Ints) -> Ints:
    """The block that was alive at each address and time."""
    found = latest(blocks.address, blocks.start, address, time)
    return np.where(pick(blocks.end, found, BEFORE) >= time, found, NONE)


def add_counted(blocks: Allocations, counted: Allocations, on_cpu: Mask) -> Allocations:
    """`blocks` and those `counted` from live objects, with a block that is in both taken once."""
    old = np.flatnonzero(blocks.start == BEFORE)
    twin = pick(old, block_at(blocks.take(old), counted.address, counted.start))
    size, origin = blocks.bytes.copy(), blocks.origin.copy()
    # A CPU free can carry the size of an earlier block there, from an earlier profile.
    corrected = (twin >= 0) & (on_cpu | (pick(origin, twin) == Origin.SEEN))
    size[twin[corrected]] = counted.bytes[corrected]
    origin[twin[corrected]] = Origin.COUNTED
    return blocks.replace(bytes=size, origin=origin).concat(counted.take(twin == NONE))


def resolve(
    blocks: Allocations, mentions: Mentions, wraps: Mask, cpu: int
) -> tuple[Allocations, Ints]:
    """Adds the blocks that are only mentioned, and gives each mention's block.

    `wraps` marks mentions by `aten::lift_fresh`, which is where `torch.from_numpy` shows.
    """
    found = block_at(blocks, mentions.address, mentions.time)
    seen = greatest(found, mentions.extent, len(blocks), 0)
    stale = (blocks.start == BEFORE) & (blocks.device == cpu) & (blocks.origin == Origin.REPORTED)
    blocks = blocks.replace(
        bytes=np.where(stale & (seen > 0), seen, blocks.bytes),
        tensor=np.maximum(blocks.tensor, greatest(found, mentions.tensor, len(blocks))),
    )

    rows = np.flatnonzero((found == NONE) & (mentions.extent > 0))
    rest, wraps = mentions.take(rows), wraps[rows]
    earlier = latest(blocks.address, blocks.start, rest.address, rest.time)
    wrapper = latest(rest.address[wraps], rest.time[wraps], rest.address, rest.time)
    group, first = group_ids(rest.address, earlier, wrapper)
    is_foreign = (earlier[first] >= 0) | (wrapper[first] >= 0)
    count = len(first)
    found[rows] = len(blocks) + group
    unreported = Allocations.of(
        device=rest.device[first],
        bytes=greatest(group, rest.extent, count),
        start=np.where(is_foreign, least(group, rest.time, count), BEFORE),
        end=NEVER,
        address=rest.address[first],
        tensor=greatest(group, rest.tensor, count),
        origin=np.where(is_foreign, Origin.FOREIGN, Origin.SEEN),
        op=np.where(is_foreign, rest.op[first], NONE),
    )
    return blocks.concat(unreported), found


def tensor_ids(blocks: Allocations, mentions: Mentions, found: Ints, is_tensor: Mask) -> Ints:
    """The profiler's tensor ids, split where it merged unrelated tensors.

    Two blocks are one tensor if one tensor object was seen on both, or if one replaced the
    other in a resize.
    """
    ids = blocks.tensor.copy()
    shared = (ids >= 0) & (pick(np.bincount(ids[ids >= 0]), ids, 0) > 1)
    rows = np.flatnonzero(pick(shared, found, False) & (mentions.impl != 0))
    group, first = group_ids(ids[found[rows]], mentions.impl[rows])
    links: nx.Graph[int] = nx.Graph()
    for one, other in ((found[rows], found[rows[first[group]]]), _resizes(blocks, mentions, found)):
        links.add_edges_from(
            zip(one[one != other].tolist(), other[one != other].tolist(), strict=True)
        )
    leader = np.arange(len(blocks))
    for component in nx.connected_components(links):
        leader[list(component)] = min(component)

    ids = greatest(leader, ids, len(blocks))[leader]
    keeps = marked(least(ids, leader, int(ids.max(initial=0)) + 1), len(blocks))
    renumbered = ~keeps[leader] & ((ids >= 0) | marked(leader[is_tensor], len(blocks))[leader])
    fresh = np.unique(leader[renumbered], return_inverse=True)[1]
    ids[renumbered] = ids.max(initial=NONE) + 1 + fresh
    return ids


def _resizes(blocks: Allocations, mentions: Mentions, found: Ints) -> tuple[Ints, Ints]:
    """A resize allocates, copies and frees, with no other allocation in between. It shows as an
    operator that frees what it writes to, or as two blocks with the same id."""
    old = np.flatnonzero(blocks.end < NEVER)
    new = latest(blocks.device, blocks.start, blocks.device[old], blocks.end[old])
    frees = (mentions.writes > 0) & (pick(blocks.free_op, found) == mentions.op)
    same_id = (blocks.tensor[old] >= 0) & (blocks.tensor[old] == blocks.tensor[new])
    is_resize = marked(found[frees], len(blocks))[old] | same_id
    is_resize &= (blocks.op[new] == blocks.free_op[old]) & (blocks.end[new] > blocks.end[old])
    is_resize &= blocks.start[new] > BEFORE
    return old[is_resize], new[is_resize]
