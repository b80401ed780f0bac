"""Forward work inside a backward pass: recomputation, and the graph of a double backward."""

from dataclasses import dataclass

import numpy as np

from memprof.graph.autograd import Autograd
from memprof.graph.phases import Phases
from memprof.trace import Mask, Trace
from memprof.trace.columns import scatter_add


@dataclass(frozen=True, eq=False)
class Nested:
    """Columns over the operators."""

    creates_graph: Mask  # the operators of a backward pass with `create_graph=True`
    recomputes: Mask  # forward operators that checkpointing runs again inside a backward node


def find_nested(trace: Trace, autograd: Autograd, phases: Phases) -> Nested:
    ops, creates_graph = trace.ops, _creates_graph(trace, autograd, phases)
    is_grad_enabled = (ops.sequence >= 0) & ~creates_graph
    return Nested(
        creates_graph, autograd.is_inside & (autograd.in_recomputed_call | is_grad_enabled)
    )


def _creates_graph(trace: Trace, autograd: Autograd, phases: Phases) -> Mask:
    """Selects the backward passes with `create_graph=True`. In those, most nodes end with grad mode
    enabled. Recomputation enables it too, but only until the node's own work starts."""
    ops, node, span = trace.ops, autograd.node, phases.span_of_op
    last = np.flatnonzero(autograd.last_inside == np.arange(len(ops)))
    majority = scatter_add(span[last], np.where(ops.sequence[last] >= 0, 1, -1), len(phases.spans))
    return (majority[span] > 0) & (node >= 0)
