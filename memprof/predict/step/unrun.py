"""Which tensors of a graph that backward never visits are held by nothing but that graph.

No node frees them, so nothing proves it. It is taken to hold unless there is a sign of a variable.
"""

import numpy as np

from memprof.analyses.modules import folded
from memprof.graph.matching import calls_running, is_in, ops_named
from memprof.inference import Ledger
from memprof.predict.step.facts import Facts
from memprof.semantics.autograd import SAVES_RESULT
from memprof.semantics.marks import WITH_HOOKS
from memprof.trace import BEFORE, NEVER, Category, Grip, Mask, pick
from memprof.trace.columns import greatest, group_ids, lower_medians, marked, rank_in_group
from memprof.trace.nesting import nearest


def only_in_unrun_graphs(facts: Facts) -> Mask:
    ledger, saves, count = facts.ledger, facts.saves, len(facts.ledger.rows)
    is_unrun = marked(saves.allocation[saves.node < 0], count)
    is_visited = marked(saves.allocation[saves.node >= 0], count) & ~is_unrun
    found = is_unrun & (ledger.rows.maker >= 0) & ~facts.is_cache
    found &= ledger.labelled(Category.ACTIVATION, Category.INPUT, Category.AUTOGRAD_DETAIL)
    if not found.any():
        return found
    found &= ~_seen_in_a_variable(ledger) & ~_outlives_its_graph(ledger, found)
    found &= ~given_to_hooks(ledger)
    return found & ~_unread_results(ledger) & ~_like_held(ledger, is_visited)


def given_to_hooks(ledger: Ledger) -> Mask:
    """What a module with hooks returns. A hook that only keeps it runs no operator to show it."""
    rows, trace = ledger.rows, ledger.trace
    frame = pick(nearest(trace.frames.parent, is_in(trace, WITH_HOOKS)), trace.ops.frame)
    call = pick(calls_running(trace, frame), rows.maker)
    return rows.last_use > pick(trace.calls.end, call, NEVER)


def _seen_in_a_variable(ledger: Ledger) -> Mask:
    """By the last search that saw it, and once its model had returned."""
    holds, calls, count = ledger.trace.holds, ledger.trace.calls, len(ledger.rows)
    made_in = ledger.trace.allocations.call[holds.allocation]
    returned = pick(calls.end, pick(calls.outermost(), made_in), BEFORE)
    is_last = holds.time == greatest(holds.allocation, holds.time, count)[holds.allocation]
    is_direct = np.isin(holds.grip, (Grip.TENSOR, Grip.TENSOR_WITH_GRAPH))
    return marked(holds.allocation[is_direct & is_last & (holds.time > returned)], count)


def _outlives_its_graph(ledger: Ledger, candidates: Mask) -> Mask:
    """A graph dies at once, with most of what the modules of one parent saved."""
    rows, trace = ledger.rows, ledger.trace
    call, above = pick(trace.ops.call, rows.maker), trace.calls.parent
    outermost = pick(trace.calls.outermost(), call)
    parent, first = group_ids(pick(above, call), outermost, rows.step)
    moment = trace.ops.start.searchsorted(rows.end)
    return moment > lower_medians(parent[candidates], moment[candidates], len(first))[parent]


def _unread_results(ledger: Ledger) -> Mask:
    """A result that no operator reads was made for a variable. Of all that its operator makes, it
    is the last to go."""
    rows, count = ledger.rows, len(ledger.trace.ops)
    passes_on = marked(rows.maker[rows.last_user >= 0], count)
    goes_last = rows.end == pick(greatest(rows.maker, rows.end, count, BEFORE), rows.maker)
    is_unread = pick(ops_named(ledger.trace, SAVES_RESULT) & ~passes_on, rows.maker, False)
    found: Mask = goes_last & is_unread
    return found


def _like_held(ledger: Ledger, is_visited: Mask) -> Mask:
    """A variable holds what outlives its backward node, and so the same tensor of other layers."""
    rows, strings = ledger.rows, ledger.strings
    layer = strings.map(rows.module, lambda name: strings.code(folded(name)))
    in_call, _ = group_ids(pick(ledger.trace.ops.call, rows.maker), rows.op, rows.bytes)
    kind, kinds = group_ids(layer, rows.source, rows.op, rows.bytes, rank_in_group(in_call))
    return marked(kind[is_visited & (rows.freeing_node < 0)], len(kinds))[kind]
