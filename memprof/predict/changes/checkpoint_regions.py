"""The checkpointed module calls: what autograd saved in each, and when each is recomputed."""

import numpy as np

from memprof.graph.phases import FORWARD
from memprof.predict.step import Step
from memprof.trace import BEFORE, NONE, Ints, Mask, pick
from memprof.trace.columns import lower_medians, mask_of, scatter_max, scatter_min
from memprof.trace.nesting import outermost


class CheckpointRegions:
    """A region is a chosen module call that is not inside another chosen call.

    `first_node` and `last_op` are columns over the module calls.
    """

    def __init__(self, step: Step, chosen: Mask) -> None:
        table, saves, count = step.facts.table, step.facts.saves, len(chosen)
        rows, trace = table.rows, table.trace
        in_forward = table.run_index.phases.of_op == FORWARD
        around = outermost(trace.calls.parent, chosen)
        self.of_op = np.where(in_forward, pick(around, trace.ops.call), NONE)
        self.made_in = pick(self.of_op, rows.maker)  # the region that created each recorded row
        region, has_run = pick(self.of_op, saves.forward), saves.node >= 0
        self.first_node = scatter_min(region[has_run], saves.node[has_run], count)
        # Recomputation stops early, as soon as the last saved tensor has been saved again.
        self.last_op = np.where(
            self.first_node >= 0, scatter_max(region, saves.forward, count), NONE
        )
        is_own = (region >= 0) & (self.made_in[saves.allocation] == region)
        last = pick(self.last_op, self.made_in)
        is_saved = mask_of(saves.allocation[is_own], len(rows))
        is_made = (rows.maker < last) | ((rows.maker == last) & is_saved)
        self.recomputed_rows = np.flatnonzero(is_made & (last >= 0))

    def needed_until(self, step: Step) -> Ints:
        """Returns the time until which each region keeps its inputs: the end of its last backward
        node.

        A branch that backward never executes is assumed to be freed at the median end of the
        tensors that it created and saved. If it has none, the saved inputs are used instead.
        """
        holds, count = step.holds.take(step.holds.forward >= 0), len(self.last_op)
        region, has_run = pick(self.of_op, holds.forward), holds.node >= 0
        is_own = ~has_run & (pick(self.made_in, step.copy_of[holds.tensor]) == region)
        is_evidence = is_own | (~has_run & ~pick(mask_of(region[is_own], count), region, True))
        is_evidence &= region >= 0
        branch_end = lower_medians(region[is_evidence], holds.end[is_evidence], count, BEFORE)
        return np.maximum(
            scatter_max(region[has_run], holds.end[has_run], count, BEFORE), branch_end
        )
