"""Trees and nested intervals, worked out a column at a time and without recursion."""

import numpy as np

from memprof.trace.columns import NEVER, NONE, Ints, Mask, group_ids, pick


def parents(start: Ints, end: Ints, thread: Ints) -> Ints:
    """For each interval, the innermost one on its thread that contains it."""
    order = np.lexsort((-end, start, thread))
    ends, threads = np.append(end[order], NEVER), thread[order]
    above = np.arange(len(order)) - 1
    above[1:][threads[1:] != threads[:-1]] = NONE
    pending = np.flatnonzero(ends[above] < ends[:-1])
    while len(pending):  # whatever a too-short candidate skipped is too short as well
        above[pending] = above[above[pending]]
        pending = pending[ends[above[pending]] < ends[pending]]
    found = np.empty(len(order), np.int64)
    found[order] = pick(order, above)
    return found


def innermost(start: Ints, end: Ints, thread: Ints, time: Ints, time_thread: Ints) -> Ints:
    """For each instant, the innermost interval on its thread that holds it."""
    found = np.full(len(time), NONE)
    above = parents(start, end, thread)
    order = np.lexsort((-end, start, thread))
    for own in np.split(order, np.flatnonzero(np.diff(thread[order])) + 1) if len(order) else ():
        asked = np.flatnonzero(time_thread == thread[own[0]])
        found[asked] = pick(own, np.searchsorted(start[own], time[asked], "right") - 1)
    ends = np.append(end, NEVER)
    pending = np.flatnonzero(ends[found] < time)
    while len(pending):
        found[pending] = above[found[pending]]
        pending = pending[ends[found[pending]] < time[pending]]
    return found


def nearest(parent: Ints, wanted: Mask) -> Ints:
    """Each node if it is wanted, or else its nearest wanted ancestor."""
    found = np.append(np.where(wanted, np.arange(len(parent)), parent), NONE)
    settled = np.append(wanted, True)
    pending = np.flatnonzero(~settled[found])
    while len(pending):
        found[pending] = found[found[pending]]
        pending = pending[~settled[found[pending]]]
    return found[:-1]


def outermost(parent: Ints, wanted: Mask) -> Ints:
    """The wanted node closest to the root, among each node and its ancestors."""
    return nearest(parent, wanted & (pick(nearest(parent, wanted), parent) == NONE))


def depths(parent: Ints) -> Ints:
    depth, above = np.append(parent >= 0, False).astype(np.int64), np.append(parent, NONE)
    while (above >= 0).any():
        depth, above = depth + depth[above], above[above]
    return depth[:-1]


def levels(parent: Ints) -> list[Ints]:
    """The nodes of a forest by depth, roots first."""
    depth = depths(parent)
    order = np.argsort(depth, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(depth[order])) + 1)


def with_ancestors(parent: Ints, wanted: Mask) -> Mask:
    found = np.append(wanted, False)
    for level in reversed(levels(parent)):
        found[parent[level[found[level]]]] = True
    return found[:-1]


def covered(start: Ints, end: Ints, time: Ints) -> Mask:
    """Whether each instant lies in any interval."""
    return np.searchsorted(np.sort(start), time, "right") > np.searchsorted(np.sort(end), time)


def union(start: Ints, end: Ints) -> tuple[Ints, Ints]:
    """The same stretches of time, as sorted intervals that do not overlap."""
    if not len(start):
        return start, end
    order = np.argsort(start, kind="stable")
    start, reach = start[order], np.maximum.accumulate(end[order])
    gap = start[1:] > reach[:-1]
    return start[np.append(True, gap)], reach[np.append(gap, True)]


def latest(key: Ints, time: Ints, asked_key: Ints, asked_time: Ints) -> Ints:
    """For each question, the last row with its key whose time is not after its own."""
    ranks, _ = group_ids(np.append(key, asked_key), np.append(time, asked_time))
    order = np.argsort(ranks[: len(key)], kind="stable")
    found = pick(order, np.searchsorted(ranks[order], ranks[len(key) :], "right") - 1)
    return np.where(pick(key, found) == asked_key, found, NONE)
