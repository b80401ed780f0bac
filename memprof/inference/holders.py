"""Choosing one holder for each allocation, among all that the searches found."""

import numpy as np

from memprof.graph.run_index import RunIndex
from memprof.trace import NONE, Category, Grip, Ints
from memprof.trace.columns import group_ids, mask_of, scatter_min


def telling_holds(run: RunIndex) -> Ints:
    """The holder that kept it longest is in the last search that saw it. Of several there, a list
    of many of its kind says more than a variable with the newest. Else the shortest path wins."""
    holds, count = run.trace.holds, len(run.trace.allocations)
    if not len(holds):
        return np.full(count, NONE)
    is_state = run.usage.reported_as(Category.PARAMETER) | run.usage.reported_as(Category.BUFFER)
    is_beside_the_point = (holds.grip == Grip.GRAPH) & is_state[holds.allocation]
    # The collector's own word names no object, so a search that has named the cycle is better.
    is_named_cycle = (holds.grip == Grip.CYCLE) & (holds.expression != NONE)
    # What a name kept from step to step is that name's, though it became garbage in the end.
    is_cycle, step = holds.grip == Grip.CYCLE, run.steps.at(holds.time)
    is_later = step > run.steps.at(run.trace.allocations.start)[holds.allocation]
    is_beside_the_point |= (
        is_cycle & mask_of(holds.allocation[is_later & ~is_cycle], count)[holds.allocation]
    )
    kind, _ = group_ids(holds.time, holds.name, run.places.made_at[holds.allocation])
    order = np.lexsort(
        (-np.bincount(kind)[kind], -holds.time, ~is_named_cycle, is_beside_the_point)
    )
    best = scatter_min(holds.allocation[order], np.arange(len(order)), count)
    return np.where(best >= 0, order[best], NONE)
