"""Forward work inside a backward pass: recomputation, and the graph of a double backward."""

from dataclasses import dataclass

import numpy as np

from memprof.graph.autograd import Autograd
from memprof.graph.phases import Phases
from memprof.trace import BEFORE, Mask, Trace, pick
from memprof.trace.columns import scatter_add


@dataclass(frozen=True, eq=False)
class Nested:
    """Columns over the operators."""

    keeps_graph: Mask  # the operators of a backward pass with `create_graph=True`
    recomputes: Mask  # forward operators that checkpointing runs again inside a backward node


def find_nested(trace: Trace, autograd: Autograd, phases: Phases) -> Nested:
    ops, keeps_graph = trace.ops, _keeps_graph(trace, autograd, phases)
    calls_module = pick(trace.calls.start, ops.call, BEFORE) >= pick(ops.start, autograd.node)
    has_gradients_on = (ops.sequence >= 0) & ~keeps_graph
    return Nested(keeps_graph, autograd.is_inside & (calls_module | has_gradients_on))


def _keeps_graph(trace: Trace, autograd: Autograd, phases: Phases) -> Mask:
    """Selects the backward passes with `create_graph=True`. In those, most nodes end with grad mode
    enabled. Recomputation enables it too, but only until the node's own work starts."""
    ops, node, span = trace.ops, autograd.node, phases.span_of_op
    last = np.flatnonzero(autograd.last_inside == np.arange(len(ops)))
    votes = scatter_add(span[last], np.where(ops.sequence[last] >= 0, 1, -1), len(phases.spans))
    return (votes[span] > 0) & (node >= 0)
