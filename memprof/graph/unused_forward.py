"""Finds the forward work that a backward pass uses, and the work that it does not."""

import numpy as np

from memprof.graph.matching import ops_named
from memprof.graph.run_index import RunIndex
from memprof.semantics.operators import BATCH_NORMS
from memprof.trace import NONE, Mask, pick
from memprof.trace.columns import mask_of
from memprof.trace.nesting import outermost, with_ancestors


class UnusedForward:
    """Columns over the operators. `has_run` selects the operators whose backward node ran, and
    `ops` those whose node did not. For those, `call` is the outermost module call in which no node
    ran. It is NONE for a branch that the loss merely ignores."""

    def __init__(self, run: RunIndex) -> None:
        trace, calls, ops = run.trace, run.trace.calls, run.trace.ops
        self.has_run = run.autograd.has_backward
        self.ops = run.autograd.makes_node & (run.autograd.node < 0) & ~self.has_run
        ran = with_ancestors(calls.parent, mask_of(ops.call[self.has_run], len(calls)))
        call = pick(outermost(calls.parent, ~ran), ops.call)
        # Inside a trained model, such a call is a teacher or a backbone whose result is detached.
        given = trace.uses.take(self.has_run[trace.uses.op])
        feeds_trained_op = mask_of(pick(call, trace.allocations.op[given.allocation]), len(calls))
        is_whole = pick((calls.parent == NONE) | feeds_trained_op, call, False)
        self.call = np.where(is_whole & self.ops, call, NONE)


def leading_to_backward(run: RunIndex) -> Mask:
    """Selects the forward operators whose results reach a backward node that ran. Without a
    backward pass, it selects every forward operator."""
    has_backward, in_forward = run.autograd.has_backward, run.phases.forward_or_other()
    if not has_backward.any():
        return in_forward
    return run.flow.upstream(has_backward, in_forward) & in_forward


def outside_training(run: RunIndex) -> Mask:
    """Selects the operators of the outermost module calls that no backward pass depends on, as in
    an evaluation. Without a backward pass, that is every call."""
    calls, in_forward = run.trace.calls, run.phases.forward_or_other()
    call = pick(calls.outermost(), run.trace.ops.call)
    # A batch norm seems to write its statistics in evaluation too, which would link every pass.
    within = in_forward & ~ops_named(run.trace, BATCH_NORMS)
    trains = mask_of(call[run.flow.upstream(run.autograd.has_backward, within)], len(calls))
    return ~pick(trains, call, True) & in_forward
