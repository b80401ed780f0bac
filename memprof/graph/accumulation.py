"""Follows each AccumulateGrad back through the graph to the leaf whose gradient it stores.

    leaf -read-> forward operator -grad_fn-> backward node -feeds-> AccumulateGrad

The profiler's event names only the gradient.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from memprof.graph.autograd import Autograd
from memprof.graph.flow import FEEDS, GRAD_FN, MADE, READ, RUNS, WRITTEN, FlowGraph, Tensor, id_of
from memprof.graph.lifetimes import Lifetimes
from memprof.trace import NONE, Mask, Trace
from memprof.trace.shapes import element_counts


class Accumulation(NamedTuple):
    node: int  # the AccumulateGrad
    feeder: int  # the backward node that computed the gradient, or NONE if it was not recorded
    forward: int  # that node's forward operator, or NONE
    incoming: Tensor
    gradient: Tensor  # what is left in `.grad`


class Leaf(NamedTuple):
    tensor: Tensor
    accumulation: Accumulation
    is_unambiguous: bool  # no other leaf of the forward operator has the same size


def find_accumulations(
    trace: Trace, autograd: Autograd, lifetimes: Lifetimes, flow: FlowGraph
) -> Iterator[Accumulation]:
    """Yields each run of AccumulateGrad. It adds to an existing gradient. If there is none, it
    stores the incoming gradient, or a copy if that has the wrong memory layout."""
    is_node = autograd.accumulates & (autograd.function == np.arange(len(trace.ops)))
    for node in np.flatnonzero(is_node).tolist():
        for incoming in flow.before(node, READ)[:1]:
            # This leaves out the node's hooks, which may write to a bucket or to the weight.
            own = [op for op in flow.after(node, RUNS) if trace.ops.parent[op] == node]
            added_to = [each for op in own for each in flow.after(op, WRITTEN)]
            made = [each for op in own for each in flow.after(op, MADE)]
            copies = [each for each in made if not lifetimes.is_scratch[id_of(each)]]
            (feeder,) = flow.before(node, FEEDS) or [NONE]
            (forward,) = (feeder != NONE and flow.before(feeder, GRAD_FN)) or [NONE]
            kept = (added_to or copies or [incoming])[-1]
            yield Accumulation(node, feeder, forward, incoming, kept)


def find_leaves(
    trace: Trace, flow: FlowGraph, accumulations: list[Accumulation], candidates: Mask
) -> Iterator[Leaf]:
    """Yields the leaf of each AccumulateGrad, if that leaf is among the `candidates`.

    The leaf is an input of the forward operator with as many elements as the gradient. Their shapes
    differ if the operator received a transposed view. Leaves of the same size, such as a norm's
    weight and bias, get gradients that were allocated in the order of the arguments.
    """
    uses = trace.uses
    elements = element_counts(trace.strings, uses.shape)
    first_use = uses.op.searchsorted(np.arange(len(trace.ops) + 1))
    arrivals = defaultdict(list)
    for each in sorted(accumulations, key=lambda each: id_of(each.incoming)):
        if each.forward != NONE:
            arrivals[each.forward, elements[first_use[each.node]]].append(each)

    for (forward, size), arrived in arrivals.items():
        inputs = {id_of(tensor): tensor for tensor in flow.before(forward, READ)}
        own = slice(first_use[forward], first_use[forward + 1])
        sized = uses.allocation[own][elements[own] == size].tolist()
        offered = [inputs[each] for each in sized if each in inputs and candidates[each]]
        for tensor, each in zip(offered, arrived, strict=False):
            yield Leaf(tensor, each, is_unambiguous=len(offered) == len(arrived) == 1)
