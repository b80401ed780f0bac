"""Telling the failures that reached the program from those that a library worked around."""

import numpy as np

from memprof.graph.matching import ops_named, under
from memprof.semantics.marks import CONVOLUTION_LAYER
from memprof.semantics.operators import TRIES_ALGORITHMS
from memprof.trace import NEVER, Mask, Trace, pick
from memprof.trace.nesting import latest


def is_worked_around(trace: Trace) -> Mask:
    """For each failure. cuDNN catches one for its workspace, and tries another algorithm. Then its
    operator goes on to allocate, or its result is still there when the next one does. An exception
    would have ended the operator, and freed what it had made."""
    failed, made = trace.ooms, trace.allocations
    if trace.simulation or not len(failed):
        return np.zeros(len(failed), bool)
    earlier = latest(made.device, made.start, failed.device, failed.time)
    later = latest(made.device, -made.start, failed.device, -failed.time - 1)
    tries = pick(ops_named(trace, TRIES_ALGORITHMS), failed.op, False)
    tries |= pick(under(trace, CONVOLUTION_LAYER), failed.frame, False)
    is_own_before, is_own_after = (
        # A snapshot has only stacks to go by.
        (tries & (failed.frame >= 0) & (pick(made.frame, row) == failed.frame))
        if trace.source == "snapshot"
        else (failed.op >= 0) & (pick(made.op, row) == failed.op)
        for row in (earlier, later)
    )
    lives_on = pick(made.end, earlier) > pick(made.start, later, NEVER)
    found: Mask = is_own_after | (tries & is_own_before & lives_on)
    return found
