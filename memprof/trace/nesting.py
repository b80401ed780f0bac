"""Vectorised, non-recursive algorithms on trees and nested intervals."""

import numpy as np

from memprof.trace.columns import NEVER, NONE, Ints, Mask, group_ids, pick


def parents(start: Ints, end: Ints, thread: Ints) -> Ints:
    """Returns, for each interval, the innermost interval on its thread that contains it."""
    order = np.lexsort((-end, start, thread))
    ends, threads = np.append(end[order], NEVER), thread[order]
    above = np.arange(len(order)) - 1
    above[1:][threads[1:] != threads[:-1]] = NONE
    pending = np.flatnonzero(ends[above] < ends[:-1])
    while len(pending):  # if a candidate ends too early, so do the intervals that it skipped
        above[pending] = above[above[pending]]
        pending = pending[ends[above[pending]] < ends[pending]]
    found = np.empty(len(order), np.int64)
    found[order] = pick(order, above)
    return found


def innermost(start: Ints, end: Ints, thread: Ints, time: Ints, time_thread: Ints) -> Ints:
    """Returns, for each instant, the innermost interval on its thread that contains it."""
    found = np.full(len(time), NONE)
    above = parents(start, end, thread)
    order = np.lexsort((-end, start, thread))
    for own in np.split(order, np.flatnonzero(np.diff(thread[order])) + 1) if len(order) else ():
        queries = np.flatnonzero(time_thread == thread[own[0]])
        found[queries] = pick(own, np.searchsorted(start[own], time[queries], "right") - 1)
    ends = np.append(end, NEVER)
    pending = np.flatnonzero(ends[found] < time)
    while len(pending):
        found[pending] = above[found[pending]]
        pending = pending[ends[found[pending]] < time[pending]]
    return found


def nearest(parent: Ints, wanted: Mask) -> Ints:
    """Returns, for each node, the node itself if wanted, or else its nearest wanted ancestor."""
    found = np.append(np.where(wanted, np.arange(len(parent)), parent), NONE)
    settled = np.append(wanted, True)
    pending = np.flatnonzero(~settled[found])
    while len(pending):
        found[pending] = found[found[pending]]
        pending = pending[~settled[found[pending]]]
    return found[:-1]


def outermost(parent: Ints, wanted: Mask) -> Ints:
    """Returns, for each node, the wanted node closest to the root among it and its ancestors."""
    return nearest(parent, wanted & (pick(nearest(parent, wanted), parent) == NONE))


def depths(parent: Ints) -> Ints:
    depth, above = np.append(parent >= 0, False).astype(np.int64), np.append(parent, NONE)
    while (above >= 0).any():
        depth, above = depth + depth[above], above[above]
    return depth[:-1]


def levels(parent: Ints) -> list[Ints]:
    """Returns the nodes of a forest, grouped by depth, roots first."""
    depth = depths(parent)
    order = np.argsort(depth, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(depth[order])) + 1)


def with_ancestors(parent: Ints, wanted: Mask) -> Mask:
    found = np.append(wanted, False)
    for level in reversed(levels(parent)):
        found[parent[level[found[level]]]] = True
    return found[:-1]


def covered(start: Ints, end: Ints, time: Ints) -> Mask:
    """Returns whether each instant lies in any interval."""
    return np.searchsorted(np.sort(start), time, "right") > np.searchsorted(np.sort(end), time)


def union(start: Ints, end: Ints) -> tuple[Ints, Ints]:
    """Merges intervals into sorted intervals that do not overlap."""
    if not len(start):
        return start, end
    order = np.argsort(start, kind="stable")
    start, reach = start[order], np.maximum.accumulate(end[order])
    gap = start[1:] > reach[:-1]
    return start[np.append(True, gap)], reach[np.append(gap, True)]


def latest(key: Ints, time: Ints, query_key: Ints, query_time: Ints) -> Ints:
    """Returns, for each query, the last row with the same key and a time not after the query's."""
    ranks, _ = group_ids(np.append(key, query_key), np.append(time, query_time))
    order = np.argsort(ranks[: len(key)], kind="stable")
    found = pick(order, np.searchsorted(ranks[order], ranks[len(key) :], "right") - 1)
    return np.where(pick(key, found) == query_key, found, NONE)
