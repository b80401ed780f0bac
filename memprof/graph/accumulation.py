"""Follows each AccumulateGrad back through the graph to the leaf whose gradient it stores.

    leaf -read-> forward operator -grad_fn-> backward node -feeds-> AccumulateGrad

The profiler's event names only the gradient.
"""

from dataclasses import dataclass

import numpy as np

from memprof.graph.autograd import Autograd
from memprof.graph.flow import FlowGraph
from memprof.graph.lifetimes import Lifetimes
from memprof.trace import NONE, Ints, Mask, Table, Trace, pick
from memprof.trace.columns import group_ids, join, rank_in_group, scatter_max, scatter_min
from memprof.trace.shapes import element_counts


@dataclass(frozen=True, eq=False)
class Accumulations(Table):
    """A row for each run of AccumulateGrad."""

    node: Ints
    feeder: Ints  # the backward node that computed the gradient, or NONE if it was not recorded
    forward: Ints  # that node's forward operator, or NONE
    incoming: Ints  # the allocation of the gradient that it receives
    gradient: Ints  # the allocation that is left in `.grad`
    incoming_version: Ints  # these two are rows of `FlowGraph.versions`
    gradient_version: Ints


@dataclass(frozen=True, eq=False)
class Leaves(Table):
    """A row for each accumulation whose leaf was found."""

    allocation: Ints
    gradient: Ints
    is_unambiguous: Ints  # 1 if no other leaf of the forward operator has the same size


def find_accumulations(
    trace: Trace, autograd: Autograd, lifetimes: Lifetimes, flow: FlowGraph
) -> Accumulations:
    """AccumulateGrad adds to an existing gradient. If there is none, it stores the incoming
    gradient, or a copy if that has the wrong memory layout."""
    count, reads, versions = len(trace.ops), flow.reads, flow.versions
    first_read = scatter_min(reads.reader, np.arange(len(reads)), count)
    is_node = autograd.accumulates & (autograd.function == np.arange(count))
    node = np.flatnonzero(is_node & (first_read >= 0))
    incoming = reads.version[first_read[node]]

    # This leaves out the node's hooks, which may write to a bucket or to the weight.
    own = flow.runs.take(trace.ops.parent[flow.runs.head] == flow.runs.tail)
    inside = pick(scatter_max(own.head, own.tail, count), versions.producer)
    is_written = versions.number > 0
    is_result = pick(is_node, inside, False) & (
        is_written | ~lifetimes.is_scratch[versions.allocation]
    )
    results = np.flatnonzero(is_result)
    # The last write counts, or else the last copy.
    results = results[np.lexsort((versions.producer[results], is_written[results]))]
    last = pick(results, scatter_max(inside[results], np.arange(len(results)), count)[node])
    gradient = np.where(last >= 0, last, incoming)
    feeder = scatter_max(flow.feeds.head, flow.feeds.tail, count)[node]
    return Accumulations(
        node=node,
        feeder=feeder,
        forward=pick(autograd.forward, feeder),
        incoming=versions.allocation[incoming],
        gradient=versions.allocation[gradient],
        incoming_version=incoming,
        gradient_version=gradient,
    )


def find_leaves(
    trace: Trace, flow: FlowGraph, accumulations: Accumulations, candidates: Mask, known: Mask
) -> Leaves:
    """Returns the leaf of each AccumulateGrad, if that leaf is among the `candidates`.

    The leaf is an input of the forward operator with as many elements as the gradient. Their shapes
    differ if the operator received a transposed view. Leaves of the same size, such as a norm's
    weight and bias, get gradients that were allocated in the order of the arguments. If there
    are fewer gradients than candidates of that size, they belong to the `known` weights first.
    """
    stored = accumulations.take(accumulations.forward != NONE)
    stored = stored.take(np.argsort(stored.incoming, kind="stable"))
    inputs = flow.reads.take(candidates[flow.reads.allocation])
    use = np.append(trace.uses.op.searchsorted(stored.node), inputs.use)
    elements = element_counts(trace.strings, trace.uses.shape[use])
    group, groups = group_ids(np.append(stored.forward, inputs.reader), elements)
    of_gradient, of_input = np.split(group, [len(stored)])
    gradient_count, input_count = (
        np.bincount(each, minlength=len(groups)) for each in (of_gradient, of_input)
    )
    is_passed_over = (input_count > gradient_count)[of_input] & ~known[inputs.allocation]
    order = np.argsort(is_passed_over, kind="stable")
    inputs, of_input = inputs.take(order), of_input[order]
    gradient, leaf = join(
        *(each * len(group) + rank_in_group(each) for each in (of_gradient, of_input))
    )
    is_only_pair = (gradient_count + input_count)[of_gradient[gradient]] == 2
    return Leaves.of(
        allocation=inputs.allocation[leaf],
        gradient=stored.gradient[gradient],
        is_unambiguous=is_only_pair,
    )
