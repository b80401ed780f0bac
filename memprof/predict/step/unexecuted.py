"""Which tensors of a graph that backward never visits are held by nothing but that graph.

No node frees them, so nothing proves it. It is taken to hold unless there is a sign of a variable.
"""

import numpy as np

from memprof.analyses.modules import folded
from memprof.graph.matching import calls_running, is_in, ops_named
from memprof.inference import AllocationTable
from memprof.predict.step.facts import RecordingFacts
from memprof.semantics.autograd import SAVES_RESULT
from memprof.semantics.marks import WITH_HOOKS
from memprof.trace import BEFORE, NEVER, Category, Grip, Mask, pick
from memprof.trace.columns import group_ids, lower_medians, mask_of, rank_in_group, scatter_max
from memprof.trace.nesting import nearest


def held_only_by_unexecuted_nodes(facts: RecordingFacts) -> Mask:
    table, saves, count = facts.table, facts.saves, len(facts.table.rows)
    is_unexecuted = mask_of(saves.allocation[saves.node < 0], count)
    is_executed = mask_of(saves.allocation[saves.node >= 0], count) & ~is_unexecuted
    found = is_unexecuted & (table.rows.maker >= 0) & ~facts.is_cache
    found &= table.labelled(Category.ACTIVATION, Category.INPUT, Category.AUTOGRAD_DETAIL)
    if not found.any():
        return found
    found &= ~_seen_in_a_variable(table) & ~_outlives_its_graph(table, found)
    found &= ~passed_to_hooks(table)
    return found & ~_unread_results(table) & ~_held_in_other_layers(table, is_executed)


def passed_to_hooks(table: AllocationTable) -> Mask:
    """What a module with hooks returns. A hook that only keeps it runs no operator to show it."""
    rows, trace = table.rows, table.trace
    frame = pick(nearest(trace.frames.parent, is_in(trace, WITH_HOOKS)), trace.ops.frame)
    call = pick(calls_running(trace, frame), rows.maker)
    return rows.last_use > pick(trace.calls.end, call, NEVER)


def _seen_in_a_variable(table: AllocationTable) -> Mask:
    """By the last search that saw it, and once its model had returned."""
    holds, calls, count = table.trace.holds, table.trace.calls, len(table.rows)
    made_in = table.trace.allocations.call[holds.allocation]
    returned = pick(calls.end, pick(calls.outermost(), made_in), BEFORE)
    is_last = holds.time == scatter_max(holds.allocation, holds.time, count)[holds.allocation]
    is_direct = np.isin(holds.grip, (Grip.TENSOR, Grip.TENSOR_WITH_GRAPH))
    return mask_of(holds.allocation[is_direct & is_last & (holds.time > returned)], count)


def _outlives_its_graph(table: AllocationTable, candidates: Mask) -> Mask:
    """A graph dies at once, with most of what the modules of one parent saved."""
    rows, trace = table.rows, table.trace
    call, above = pick(trace.ops.call, rows.maker), trace.calls.parent
    outermost = pick(trace.calls.outermost(), call)
    parent, first = group_ids(pick(above, call), outermost, rows.step)
    moment = trace.ops.start.searchsorted(rows.end)
    return moment > lower_medians(parent[candidates], moment[candidates], len(first))[parent]


def _unread_results(table: AllocationTable) -> Mask:
    """A result that no operator reads was made for a variable. Of all that its operator makes, it
    is the last to go."""
    rows, count = table.rows, len(table.trace.ops)
    passes_on = mask_of(rows.maker[rows.last_user >= 0], count)
    goes_last = rows.end == pick(scatter_max(rows.maker, rows.end, count, BEFORE), rows.maker)
    is_unread = pick(ops_named(table.trace, SAVES_RESULT) & ~passes_on, rows.maker, False)
    found: Mask = goes_last & is_unread
    return found


def _held_in_other_layers(table: AllocationTable, is_executed: Mask) -> Mask:
    """A variable holds what outlives its backward node, and so the same tensor of other layers."""
    rows, strings = table.rows, table.strings
    layer = strings.map(rows.module, lambda name: strings.code(folded(name)))
    in_call, _ = group_ids(pick(table.trace.ops.call, rows.maker), rows.op, rows.bytes)
    kind, kinds = group_ids(layer, rows.source, rows.op, rows.bytes, rank_in_group(in_call))
    return mask_of(kind[is_executed & (rows.freeing_node < 0)], len(kinds))[kind]
