"""Distinguishes out-of-memory errors that reached the program from those that a library caught."""

import numpy as np

from memprof.graph.matching import ops_named, under
from memprof.graph.phases import BACKWARD
from memprof.graph.run_index import RunIndex
from memprof.semantics.operators import AUTOTUNED
from memprof.semantics.trace_patterns import CONVOLUTION_LAYER
from memprof.trace import NEVER, Evidence, Ints, Mask, pick
from memprof.trace.nesting import latest


def is_worked_around(run: RunIndex) -> Mask:
    """For each failed request, whether a library caught the error.

    cuDNN catches the error for its workspace, and tries another algorithm. The operator then
    allocates again, or its result is still alive at the next allocation. An exception would have
    ended the operator, and freed what it had allocated.
    """
    trace, failed, made = run.trace, run.trace.ooms, run.trace.allocations
    if trace.simulation or not len(failed):
        return np.zeros(len(failed), bool)
    earlier = latest(made.device, made.start, failed.device, failed.time)
    later = latest(made.device, -made.start, failed.device, -failed.time - 1)
    is_autotuned = pick(ops_named(trace, AUTOTUNED), failed.op, False)
    is_autotuned |= pick(under(trace, CONVOLUTION_LAYER), failed.frame, False)
    if not trace.has(Evidence.OPERATORS):  # a snapshot has only stacks, which layers share
        is_own_before = (failed.frame >= 0) & (pick(made.frame, earlier) == failed.frame)
        continues = _in_one_backward_pass(run, failed.op, pick(made.op, later))
    else:
        is_own_before = (failed.op >= 0) & (pick(made.op, earlier) == failed.op)
        continues = (failed.op >= 0) & (pick(made.op, later) == failed.op)
    stays_alive = pick(made.end, earlier) > pick(made.start, later, NEVER)
    found: Mask = continues | (is_autotuned & is_own_before & stays_alive)
    return found


def _in_one_backward_pass(run: RunIndex, one: Ints, other: Ints) -> Mask:
    """Whether both operators are in the same backward pass, in the middle of which no script can
    catch an exception."""
    span = run.phases.span_of_op
    is_backward = pick(run.phases.of_op, one) == BACKWARD
    found: Mask = is_backward & (pick(span, one) == pick(span, other))
    return found
