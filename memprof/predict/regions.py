"""The calls that are checkpointed: what autograd saved in each, and when each runs again."""

from dataclasses import dataclass

import numpy as np

from memprof.graph.phases import BACKWARD, FORWARD
from memprof.ledger import Ledger
from memprof.trace import BEFORE, NEVER, NONE, Ints, Mask, Table, pick
from memprof.trace.columns import greatest, least, marked
from memprof.trace.nesting import outermost


@dataclass(frozen=True, eq=False)
class Holds(Table):
    """A row for each tensor that a forward operator saved."""

    allocation: Ints
    forward: Ints  # the operator
    node: Ints  # NONE if backward never came to it
    until: Ints  # the end of that node, or else of its graph


def find_holds(ledger: Ledger) -> Holds:
    run = ledger.structure
    saves = run.saves.take(run.lives.phase[run.saves.allocation] != BACKWARD)
    if ledger.trace.edition == 1:  # there, a branch that never ran adds no recomputed rows
        saves = saves.take(saves.node >= 0)
    node = pick(run.autograd.node, saves.node)
    until = np.where(node >= 0, pick(run.trace.ops.end, node), ledger.rows.end[saves.allocation])
    return Holds(saves.allocation, saves.forward, node, until)


class Regions:
    """Columns over the module calls. A region is a chosen call with no chosen call around it."""

    def __init__(self, ledger: Ledger, holds: Holds, chosen: Mask) -> None:
        ops, calls, count = ledger.trace.ops, ledger.trace.calls, len(chosen)
        in_forward = ledger.structure.phases.of_op == FORWARD
        self.of_op = np.where(in_forward, pick(outermost(calls.parent, chosen), ops.call), NONE)
        self.of_hold = region = pick(self.of_op, holds.forward)
        self.last_saver = greatest(region, holds.forward, count)
        has_run = holds.node >= 0
        self.first_node = least(region[has_run], holds.node[has_run], count)
        # An unrun branch dies when most of what it made and saved does, or failing that, of what
        # it was given. A variable may hold some of those longer.
        is_own = ~has_run & (pick(self.of_op, ledger.rows.maker[holds.allocation]) == region)
        is_telling = is_own | (~has_run & ~pick(marked(region[is_own], count), region, True))
        own, death = _lower_medians(region[is_telling], holds.until[is_telling])
        self.branch_end = greatest(own, death, count, BEFORE)
        last_node_end = greatest(region[has_run], holds.until[has_run], count, BEFORE)
        self.needed_until = np.maximum(last_node_end, self.branch_end)

        rerun = np.flatnonzero(self.first_node >= 0)
        rerun = rerun[np.argsort(self.first_node[rerun])]
        self.pauses = ops.start[self.first_node[rerun]]
        length = ops.end[self.last_saver[rerun]] - calls.start[rerun] + 2
        self._delay = np.append(0, np.cumsum(length))
        # From a time in a region's first run to the same point in its second.
        self.shift = self.warp(pick(ops.start, self.first_node)) + 1 - calls.start

    def warp(self, time: Ints) -> Ints:
        """From recorded times to times with backward paused for each recomputation."""
        shifted = time + self._delay[np.searchsorted(self.pauses, time)]
        return np.where((time == BEFORE) | (time == NEVER), time, shifted)

    def last_rerun_op(self, region: Ints) -> Ints:
        """Recomputation stops at the last operator that saves. NONE if it never starts."""
        return pick(np.where(self.first_node >= 0, self.last_saver, NONE), region)


def _lower_medians(groups: Ints, values: Ints) -> tuple[Ints, Ints]:
    """Each group that occurs, and its median."""
    distinct, count = np.unique(groups, return_counts=True)
    middle = np.cumsum(count) - count + (count - 1) // 2
    return distinct, values[np.lexsort((values, groups))][middle]
