"""Telling the failures that reached the program from those that a library worked around."""

import numpy as np

from memprof.graph.matching import ops_named, under
from memprof.graph.phases import BACKWARD
from memprof.graph.run_index import RunIndex
from memprof.semantics.marks import CONVOLUTION_LAYER
from memprof.semantics.operators import TRIES_ALGORITHMS
from memprof.trace import NEVER, Evidence, Ints, Mask, pick
from memprof.trace.nesting import latest


def is_worked_around(run: RunIndex) -> Mask:
    """For each failure. cuDNN catches one for its workspace, and tries another algorithm. Then its
    operator goes on to allocate, or its result is still there when the next one does. An exception
    would have ended the operator, and freed what it had made."""
    trace, failed, made = run.trace, run.trace.ooms, run.trace.allocations
    if trace.simulation or not len(failed):
        return np.zeros(len(failed), bool)
    earlier = latest(made.device, made.start, failed.device, failed.time)
    later = latest(made.device, -made.start, failed.device, -failed.time - 1)
    tries = pick(ops_named(trace, TRIES_ALGORITHMS), failed.op, False)
    tries |= pick(under(trace, CONVOLUTION_LAYER), failed.frame, False)
    if not trace.has(Evidence.OPERATORS):  # it has only stacks to go by, and layers share those
        is_own_before = (failed.frame >= 0) & (pick(made.frame, earlier) == failed.frame)
        goes_on = _in_one_backward_pass(run, failed.op, pick(made.op, later))
    else:
        is_own_before = (failed.op >= 0) & (pick(made.op, earlier) == failed.op)
        goes_on = (failed.op >= 0) & (pick(made.op, later) == failed.op)
    lives_on = pick(made.end, earlier) > pick(made.start, later, NEVER)
    found: Mask = goes_on | (tries & is_own_before & lives_on)
    return found


def _in_one_backward_pass(run: RunIndex, one: Ints, other: Ints) -> Mask:
    """No script can catch an exception in the middle of one."""
    span = run.phases.span_of_op
    is_backward = pick(run.phases.of_op, one) == BACKWARD
    found: Mask = is_backward & (pick(span, one) == pick(span, other))
    return found
