"""Finds the results that a loop without backward collects from separate batches. Smaller batches
give more of them, so their total stays the same."""

import numpy as np

from memprof.analyses.findings.context import FindingContext
from memprof.graph.matching import ops_named
from memprof.semantics.operators import BATCH_NORMS, CONCATENATIONS
from memprof.trace import Mask, pick
from memprof.trace.columns import mask_of


def collected_from_batches(context: FindingContext, has_batch: Mask, evaluates: Mask) -> Mask:
    """Marks those results among `has_batch`, and what is computed from their concatenation.
    `evaluates` marks the operators that no backward pass depends on."""
    flow, rows, ops = context.run.flow, context.rows, context.trace.ops
    op_pass = context.passes.start.searchsorted(ops.start, "right") - 1
    row_pass = pick(op_pass, rows.maker)
    is_evaluated = mask_of(op_pass[evaluates], len(context.passes))
    has_statistics = ops_named(context.trace, BATCH_NORMS)  # which link one pass to the next

    def shares_samples(first: int, later: int) -> bool:
        """As do the steps of a generation, and several models that get one batch."""
        in_first, in_later = ((op_pass == each) & (ops.call >= 0) for each in (first, later))
        between = (op_pass >= first) & (op_pass <= later) & ~has_statistics
        return bool(flow.dependents(flow.inputs_of(in_first) & has_batch, between)[in_later].any())

    # As in `all = torch.cat([all, new])`, where `all` may be from a step that was not recorded.
    joins = ops_named(context.trace, CONCATENATIONS) & (ops.call < 0)
    is_joined = pick(joins, rows.maker, True) & has_batch & context.is_read_in_later_pass
    extends = pick(flow.readers_of(is_joined) & joins, rows.maker, False)
    is_result = (has_batch | extends) & pick(is_evaluated, row_pass, False)

    collected = np.zeros(len(rows), bool)
    for own in context.groups(is_result & (extends | (context.passes_outlived > 0)), context.site):
        alike = np.flatnonzero(is_result & (context.site == context.site[own[0]]))
        passes, first = np.unique(row_pass[alike], return_index=True)
        # A loop's variable keeps one result while the next is made, but not the one after that.
        is_kept = (rows.end[alike[first[:-2]]] > rows.start[alike[first[2:]]]).any()
        is_shared = len(passes) > 1 and shares_samples(passes[0], passes[1])
        collected[alike] = (is_kept or extends[alike].any()) and not is_shared
    collected |= has_batch & flow.inputs_of(mask_of(rows.maker[collected & extends], len(ops)))
    joined = flow.readers_of(collected) & joins
    later = flow.downstream(joined, (ops.call < 0) & np.isin(op_pass, op_pass[joined]))
    found: Mask = collected | flow.results_of(later)
    return found & has_batch
