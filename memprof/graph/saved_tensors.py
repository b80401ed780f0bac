"""Infers which tensors autograd saved for backward. The profiler does not record that."""

from functools import partial

import numpy as np

from memprof.graph.autograd import Autograd
from memprof.graph.flow import Reads
from memprof.graph.lifetimes import Lifetimes
from memprof.graph.matching import ops_named
from memprof.graph.nested import Nested
from memprof.graph.phases import BACKWARD, FORWARD, Phases
from memprof.semantics.autograd import SAVES_INDICES, SAVES_NO_VALUES, SAVES_RESULT, SCALES
from memprof.trace import BEFORE, NEVER, NONE, Evidence, Ints, Mask, Trace, pick
from memprof.trace.columns import mask_of, scatter_add, scatter_max
from memprof.trace.shapes import MAX_ITEM_SIZE, is_floating


def used_by_backward(
    trace: Trace, autograd: Autograd, phases: Phases, nested: Nested, lifetimes: Lifetimes
) -> tuple[Ints, Ints]:
    """Returns saved allocations, each with an operator of a backward node that read or freed it.

    A node can reach only what was saved for it, and the gradients that its own pass computes.
    """
    allocations, uses = trace.allocations, trace.uses
    allocation = np.append(uses.allocation, np.arange(len(allocations)))
    op = np.append(uses.op, allocations.free_op)
    in_node = pick((autograd.node >= 0) & ~autograd.accumulates, op, False)
    allocation, op = allocation[in_node], op[in_node]
    is_earlier = lifetimes.span[allocation] < phases.span_of_op[op]
    # A node also frees the intermediate results of its recomputation, which were never saved.
    last_user = scatter_max(allocation, op, len(allocations))[allocation]
    is_recomputed = pick(nested.recomputes, allocations.op[allocation], False)
    is_recomputed &= ~nested.recomputes[op] & ~nested.recomputes[last_user]
    is_saved = (is_earlier | is_recomputed) & ~lifetimes.is_scratch[allocation]
    return allocation[is_saved], op[is_saved]


def freed_by_backward(
    trace: Trace, autograd: Autograd, phases: Phases, nested: Nested, lifetimes: Lifetimes
) -> Mask:
    """Selects the saved tensors of a trace without tensor ids. The only evidence there is that a
    backward pass frees them."""
    spans = phases.spans
    if trace.has(Evidence.OPERATORS):
        freed, _ = used_by_backward(trace, autograd, phases, nested, lifetimes)
        return mask_of(freed, len(trace.allocations))
    end = trace.allocations.end
    freed_in = np.searchsorted(spans.start, end, "right") - 1
    in_backward = (pick(spans.name, freed_in) == BACKWARD) & (end <= pick(spans.end, freed_in))
    found: Mask = in_backward & (lifetimes.phase == FORWARD)
    return found


def saved_for_unexecuted_nodes(
    trace: Trace, autograd: Autograd, lifetimes: Lifetimes, reads: Reads
) -> tuple[Ints, Ints, Ints]:
    """Returns the allocations saved for nodes that never ran, the forward operator of each, and the
    operator that sees the saved version: the forward operator for an input, and the next one for a
    result.

    No node shows these tensors, so two conditions must both hold. The operator's derivative may
    need the tensor. And the tensor outlives everything computed from that operator, as the autograd
    graph does.
    """
    unexecuted = _with_unexecuted_node(trace, autograd, reads)
    given, user = _inputs_needed(trace, unexecuted)
    result, maker = _results_needed(trace, unexecuted, lifetimes)
    allocation, forward = np.append(given, result), np.append(user, maker)
    seen_by = np.append(user, maker + 1)
    alive_until = _graph_alive_until(trace)[_last_dependents(trace, unexecuted, reads)[forward]]
    is_saved = trace.allocations.end[allocation] > alive_until
    return allocation[is_saved], forward[is_saved], seen_by[is_saved]


def _with_unexecuted_node(trace: Trace, autograd: Autograd, reads: Reads) -> Mask:
    """Selects the forward operators that created a node which no backward pass ran."""
    ops, outside = trace.ops, autograd.node < 0
    unexecuted = autograd.makes_node & outside & ~autograd.has_backward
    # Only the next operator's sequence number shows that an operator created a node. So the last
    # operator is judged by its inputs.
    for last in np.flatnonzero((ops.sequence >= 0) & outside)[-1:].tolist():
        follows_one = pick(unexecuted, reads.producer[reads.reader == last], False).any()
        unexecuted[last] |= follows_one and not autograd.has_backward[last]
    return unexecuted


def _inputs_needed(trace: Trace, unexecuted: Mask) -> tuple[Ints, Ints]:
    uses, named = trace.uses.take(unexecuted[trace.uses.op]), partial(ops_named, trace)
    is_tensor = trace.allocations.bytes[uses.allocation] > MAX_ITEM_SIZE
    scales_by_number = named(SCALES) & (scatter_add(uses.op, is_tensor, len(unexecuted)) < 2)
    is_needed = np.where(
        trace.strings.where(uses.dtype, is_floating),
        ~(named(SAVES_NO_VALUES)[uses.op] | (scales_by_number[uses.op] & is_tensor)),
        (~named(SAVES_NO_VALUES) | named(SAVES_INDICES))[uses.op],
    )
    is_needed &= uses.writes == 0  # an operator saves a copy of an input that it overwrites
    return uses.allocation[is_needed], uses.op[is_needed]


def _results_needed(trace: Trace, unexecuted: Mask, lifetimes: Lifetimes) -> tuple[Ints, Ints]:
    """Returns the results of operators that save their result, and every auxiliary result, such as
    a dropout mask. Each comes with its operator."""
    allocations, uses = trace.allocations, trace.uses
    made = np.flatnonzero(pick(unexecuted, allocations.op, False) & ~lifetimes.is_scratch)
    made = made[np.argsort(allocations.end[made], kind="stable")]
    maker = allocations.op[made]
    is_used = mask_of(uses.allocation, len(allocations))[made]
    # If no output is used, the main result is the last to be freed: a tensor drops its graph first.
    has_result = mask_of(np.append(maker[is_used], uses.op[uses.writes > 0]), len(unexecuted))
    is_freed_last = mask_of(scatter_max(maker, np.arange(len(made)), len(unexecuted)), len(made))
    is_auxiliary = ~is_used & (has_result[maker] | ~is_freed_last)
    saves_result = unexecuted & ops_named(trace, SAVES_RESULT)
    is_needed = is_auxiliary | saves_result[maker]
    in_place = saves_result[uses.op] & (uses.writes > 0)
    return (
        np.append(made[is_needed], uses.allocation[in_place]),
        np.append(maker[is_needed], uses.op[in_place]),
    )


def _graph_alive_until(trace: Trace) -> Ints:
    """For each operator, returns the last time at which its autograd graph certainly existed: the
    operator's end, or the next operator's start if the result was still alive."""
    ops, allocations = trace.ops, trace.allocations
    next_start = np.append(ops.start[1:], NEVER)[: len(ops)]
    results_end = scatter_max(allocations.op, allocations.end, len(ops), BEFORE)
    return np.where(results_end > next_start, np.maximum(next_start, ops.end), ops.end)


def _last_dependents(trace: Trace, unexecuted: Mask, reads: Reads) -> Ints:
    """For each operator with an unexecuted node, returns the last such operator that depends on
    it."""
    # Running statistics pass from one forward pass to the next, and carry no autograd graph.
    carries_graph = pick(unexecuted, trace.allocations.op, False)[reads.allocation]
    reads = reads.take(
        carries_graph & unexecuted[reads.reader] & pick(unexecuted, reads.producer, False)
    )
    end = np.where(unexecuted, np.arange(len(unexecuted)), NONE).tolist()
    for reader, producer in zip(
        reads.reader[::-1].tolist(), reads.producer[::-1].tolist(), strict=True
    ):
        end[producer] = max(end[producer], end[reader])
    return np.array(end, np.int64)
