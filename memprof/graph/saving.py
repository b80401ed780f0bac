"""Telling which tensors autograd saved. The profiler does not say."""

from functools import partial

import numpy as np

from memprof.graph.autograd import Autograd
from memprof.graph.flow import FlowGraph, id_of
from memprof.graph.lifetimes import Lifetimes
from memprof.graph.matching import ops_named
from memprof.graph.nested import Nested
from memprof.graph.phases import BACKWARD, FORWARD, Phases
from memprof.semantics.autograd import SAVES_INDICES, SAVES_NO_VALUES, SAVES_RESULT, SCALES
from memprof.trace import BEFORE, NEVER, NONE, Evidence, Ints, Mask, Trace, pick
from memprof.trace.columns import mask_of, scatter_add, scatter_max
from memprof.trace.shapes import LARGEST_NUMBER, is_floating


def taken_by_backward(
    trace: Trace, autograd: Autograd, phases: Phases, nested: Nested, lifetimes: Lifetimes
) -> tuple[Ints, Ints]:
    """Saved allocations, each with an operator of a backward node that read or released it.

    A node can reach only what was saved for it, and the gradients that its own pass makes.
    """
    allocations, uses = trace.allocations, trace.uses
    allocation = np.append(uses.allocation, np.arange(len(allocations)))
    op = np.append(uses.op, allocations.free_op)
    in_node = pick((autograd.node >= 0) & ~autograd.accumulates, op, False)
    allocation, op = allocation[in_node], op[in_node]
    is_earlier = lifetimes.span[allocation] < phases.span_of_op[op]
    # A node also frees what its recomputation is done with, and that was never saved.
    last_taker = scatter_max(allocation, op, len(allocations))[allocation]
    is_recomputed = pick(nested.recomputes, allocations.op[allocation], False)
    is_recomputed &= ~nested.recomputes[op] & ~nested.recomputes[last_taker]
    is_saved = (is_earlier | is_recomputed) & ~lifetimes.is_scratch[allocation]
    return allocation[is_saved], op[is_saved]


def freed_by_backward(
    trace: Trace, autograd: Autograd, phases: Phases, nested: Nested, lifetimes: Lifetimes
) -> Mask:
    """Without tensor ids, the one sign of a saved tensor is that a backward pass frees it."""
    spans = phases.spans
    if trace.has(Evidence.OPERATORS):
        freed, _ = taken_by_backward(trace, autograd, phases, nested, lifetimes)
        return mask_of(freed, len(trace.allocations))
    end = trace.allocations.end
    freed_in = np.searchsorted(spans.start, end, "right") - 1
    in_backward = (pick(spans.name, freed_in) == BACKWARD) & (end <= pick(spans.end, freed_in))
    found: Mask = in_backward & (lifetimes.phase == FORWARD)
    return found


def saved_by_unrun(
    trace: Trace, autograd: Autograd, lifetimes: Lifetimes, flow: FlowGraph
) -> tuple[Ints, Ints, Ints]:
    """Allocations saved for nodes that never ran. Each comes with the forward operator, and with
    the operator that finds the saved version: the same one for an input, the next for a result.

    No node shows these, so two things must both hold. The operator's derivative may need the
    tensor. And the tensor outlives all that was computed from that operator, as the graph does.
    """
    unrun = _unrun(trace, autograd, flow)
    given, taker = _inputs_needed(trace, unrun)
    result, maker = _results_needed(trace, unrun, lifetimes)
    allocation, forward = np.append(given, result), np.append(taker, maker)
    finder = np.append(taker, maker + 1)
    graph_lifetimes = _last_sign_of_life(trace)[_branch_ends(trace, unrun, flow)[forward]]
    lasts = trace.allocations.end[allocation] > graph_lifetimes
    return allocation[lasts], forward[lasts], finder[lasts]


def _unrun(trace: Trace, autograd: Autograd, flow: FlowGraph) -> Mask:
    """Forward operators that made a node which no backward pass ran."""
    ops, outside = trace.ops, autograd.node < 0
    unrun = autograd.makes_node & outside & ~mask_of(autograd.forward, len(ops))
    # Only the next operator's number shows that one made a node. The last one goes by its inputs.
    for last in np.flatnonzero((ops.sequence >= 0) & outside)[-1:].tolist():
        unrun[last] |= unrun[flow.producers_of(last)].any() and last not in autograd.forward
    return unrun


def _inputs_needed(trace: Trace, unrun: Mask) -> tuple[Ints, Ints]:
    uses, named = trace.uses.take(unrun[trace.uses.op]), partial(ops_named, trace)
    is_tensor = trace.allocations.bytes[uses.allocation] > LARGEST_NUMBER
    scales_by_number = named(SCALES) & (scatter_add(uses.op, is_tensor, len(unrun)) < 2)
    is_needed = np.where(
        trace.strings.where(uses.dtype, is_floating),
        ~(named(SAVES_NO_VALUES)[uses.op] | (scales_by_number[uses.op] & is_tensor)),
        (~named(SAVES_NO_VALUES) | named(SAVES_INDICES))[uses.op],
    )
    is_needed &= uses.writes == 0  # of what it overwrites, an operator saves a copy
    return uses.allocation[is_needed], uses.op[is_needed]


def _results_needed(trace: Trace, unrun: Mask, lifetimes: Lifetimes) -> tuple[Ints, Ints]:
    """The results of operators that save theirs, and what any makes on the side: a mask, say."""
    allocations, uses = trace.allocations, trace.uses
    made = np.flatnonzero(pick(unrun, allocations.op, False) & ~lifetimes.is_scratch)
    made = made[np.argsort(allocations.end[made], kind="stable")]
    maker = allocations.op[made]
    is_passed_on = mask_of(uses.allocation, len(allocations))[made]
    # Where nothing is passed on, the result is the last to go: a tensor drops its graph first.
    has_result = mask_of(np.append(maker[is_passed_on], uses.op[uses.writes > 0]), len(unrun))
    goes_last = mask_of(scatter_max(maker, np.arange(len(made)), len(unrun)), len(made))
    is_on_the_side = ~is_passed_on & (has_result[maker] | ~goes_last)
    saves_result = unrun & ops_named(trace, SAVES_RESULT)
    is_needed = is_on_the_side | saves_result[maker]
    in_place = saves_result[uses.op] & (uses.writes > 0)
    return (
        np.append(made[is_needed], uses.allocation[in_place]),
        np.append(maker[is_needed], uses.op[in_place]),
    )


def _last_sign_of_life(trace: Trace) -> Ints:
    """For each operator, when its graph was surely still there: as it ended, and as the next one
    started if its result was alive then."""
    ops, allocations = trace.ops, trace.allocations
    next_start = np.append(ops.start[1:], NEVER)[: len(ops)]
    results_end = scatter_max(allocations.op, allocations.end, len(ops), BEFORE)
    return np.where(results_end > next_start, np.maximum(next_start, ops.end), ops.end)


def _branch_ends(trace: Trace, unrun: Mask, flow: FlowGraph) -> Ints:
    """For each unrun operator, the last one that depends on it."""
    is_unrun = unrun.tolist()
    # Running statistics pass from one forward pass to the next, and carry no graph along.
    carries_graph = pick(unrun, trace.allocations.op, False).tolist()
    end = [NONE] * len(unrun)

    def unclaimed_makers(op: int) -> list[int]:
        makers = flow.producers_of(op, lambda tensor: carries_graph[id_of(tensor)])
        return [maker for maker in makers if is_unrun[maker] and end[maker] == NONE]

    for last in reversed(np.flatnonzero(unrun).tolist()):
        if end[last] == NONE:
            end[last] = last
            for _, op in flow.search(last, unclaimed_makers):
                end[op] = last
    return np.array(end, np.int64)
