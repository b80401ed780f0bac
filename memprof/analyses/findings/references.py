"""Everything that refers to a finding's allocations at one moment."""

from typing import NamedTuple

import numpy as np

from memprof.analyses.findings.call_stack import CallStack
from memprof.analyses.findings.holders import HolderPath, holder_at
from memprof.text import listed
from memprof.trace import BEFORE, NEVER, NONE, HoldKind, Ints, pick
from memprof.trace.columns import group_ids, mask_of, scatter_max, scatter_min
from memprof.trace.referrers import Referrer, ReferrerKind

NOTEBOOK_KINDS = (ReferrerKind.CELL_OUTPUT, ReferrerKind.LAST_ERROR)


class References(NamedTuple):
    # Each variable, with its known paths. A search names only the shortest path to each object, so
    # a second name for a container has none.
    paths: dict[Referrer, list[HolderPath]]
    uncertain: frozenset[Referrer] = frozenset()  # those that were gone again at the next search
    has_cycle: bool = False

    def of_kind(self, *kinds: ReferrerKind) -> list[Referrer]:
        return [each for each in self.paths if each.kind in kinds]


def references_to(stack: CallStack, rows: Ints, hold: Ints) -> References:
    """Returns what the searches just before and just after `stack.time` found to refer to `rows`.
    For a row that no search saw, `hold` gives a search that saw its counterpart in another step.
    Locals of functions that are not running are left out, and so are graphs on which backward has
    run since the search."""
    context, holds = stack.context, stack.context.trace.holds
    count, is_named = len(context.rows), holds.grip != HoldKind.CYCLE
    is_wanted = mask_of(rows, count)[holds.allocation] & is_named
    is_after = holds.time > stack.time
    early, late = (holds.take(is_wanted & side) for side in (~is_after, is_after))
    before = scatter_max(early.allocation, early.time, count, BEFORE)[holds.allocation]
    after = scatter_min(late.allocation, late.time, count)[holds.allocation]
    is_nearest = is_wanted & ((holds.time == before) | (holds.time == after))
    is_last = is_wanted & (holds.time == np.where(after == NONE, before, after))
    search, _ = group_ids(holds.allocation, holds.time)
    unseen = rows[~mask_of(holds.allocation[is_wanted], count)[rows]]
    is_counterpart = np.isin(search, pick(search, hold[unseen])) & is_named

    chosen = np.flatnonzero(is_nearest | is_counterpart)
    is_certain = (is_last | is_counterpart)[chosen]
    saves = context.run.saves
    run_at = scatter_max(saves.allocation, pick(context.trace.ops.end, saves.node, NEVER), count)
    run_at = run_at[holds.allocation[chosen]]
    has_left_graph = (holds.time[chosen] < run_at) & (run_at <= stack.time)
    _, distinct = group_ids(holds.name[chosen], holds.referrers[chosen], is_certain, has_left_graph)
    paths: dict[Referrer, list[HolderPath]] = {}
    certain, has_cycle = set(), False
    for at in np.sort(distinct).tolist():
        holder = holder_at(context, int(chosen[at]))
        has_cycle |= holder.referrers.has_cycle
        gone = holder.referrers.through_graphs if has_left_graph[at] else ()
        for each in holder.referrers.variables:
            if each not in gone and (each.function is None or stack.is_running(each.function)):
                is_start = (each.variable, each.function) == (holder.variable, holder.function)
                paths.setdefault(each, []).extend([holder] * is_start)
                certain |= {each} if is_certain[at] else set()
    return References(paths, frozenset(paths.keys() - certain if certain else ()), has_cycle)


def also_held_by(references: References, holder: HolderPath) -> str:
    """Returns a sentence that names the holders other than `holder`, or an empty string."""
    others = [
        each.name
        for each in references.paths
        if (each.variable, each.function) != (holder.variable, holder.function)
        and each not in references.uncertain
        and each.kind not in (ReferrerKind.LAST_ERROR, ReferrerKind.LIBRARY)
    ]
    verb = "refers" if len(others) == 1 else "refer"
    return f" {listed(others)} also {verb} to that memory." if others else ""
