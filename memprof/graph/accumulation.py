"""Following each AccumulateGrad back through the graph to the tensor whose gradient it stores.

    leaf -read-> forward operator -undone-> backward node -feeds-> AccumulateGrad

The event itself names only the gradient.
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
    feeder: int  # these two are NONE where they were not recorded
    forward: int
    incoming: Tensor
    gradient: Tensor  # what is left in `.grad`


class Leaf(NamedTuple):
    tensor: Tensor
    accumulation: Accumulation
    is_sure: bool  # no other leaf of that operator has its size


def find_accumulations(
    trace: Trace, autograd: Autograd, lifetimes: Lifetimes, flow: FlowGraph
) -> Iterator[Accumulation]:
    """AccumulateGrad adds to the gradient that exists. With none, it keeps the one that comes in,
    or a copy if that is badly laid out."""
    is_node = autograd.accumulates & (autograd.function == np.arange(len(trace.ops)))
    for node in np.flatnonzero(is_node).tolist():
        for incoming in flow.before(node, READ)[:1]:
            # Its hooks run beside it, and may write to a bucket or to the weight.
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
    """The leaf of each AccumulateGrad, if it is among the `candidates`.

    It is an input of the forward operator, and has as many elements as its gradient; the shapes
    differ if the operator was given a transposed view. Leaves of one size, such as a norm's weight
    and bias, get gradients that were allocated in the order of the arguments.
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
            yield Leaf(tensor, each, is_sure=len(offered) == len(arrived) == 1)
