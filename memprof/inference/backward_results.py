"""The allocations that a backward pass leaves behind, judged by their lifetimes and sizes."""

import numpy as np

from memprof.graph.phases import BACKWARD
from memprof.graph.run_index import RunIndex
from memprof.inference.input_shapes import gradient_sizes
from memprof.semantics.autograd import INITIAL_GRADIENTS
from memprof.trace import NEVER, Evidence, Mask, pick
from memprof.trace.shapes import BLOCK_SLACK


def outlives_backward(run: RunIndex) -> Mask:
    """Selects what backward allocates and leaves alive, except the graph of a later pass."""
    is_for_later = run.is_saved | run.usage.made_by(
        run.nested.creates_graph | run.nested.recomputes
    )
    outlives = (run.lifetimes.phase == BACKWARD) & run.lifetimes.outlives_span
    found: Mask = outlives & ~is_for_later & ~_is_initial_gradient(run)
    return found


def outlives_backward_with_gradient_size(run: RunIndex) -> Mask:
    """Like `outlives_backward`. If the trace has AccumulateGrad's input shapes, a block on an
    accelerator must also fit one of them, which rules out a kernel's workspace."""
    found, size, sizes = outlives_backward(run), run.trace.allocations.bytes, gradient_sizes(run)
    if len(sizes):
        below = pick(sizes, np.searchsorted(sizes, size, "right") - 1, 0)
        found &= run.lifetimes.on_cpu | (size - below <= BLOCK_SLACK)
    return found


def alive_at_end_of_backward(run: RunIndex, is_workspace: Mask) -> Mask:
    """Selects a snapshot's gradients that are cleared before the next allocation, and so seem to
    be freed inside their pass. They are alive at the pass's last allocation, and have the size of
    a persistent block."""
    allocations, lifetimes = run.trace.allocations, run.lifetimes
    persistent = allocations.bytes[lifetimes.is_persistent & (allocations.end == NEVER)]
    at_end = allocations.end > pick(run.phases.spans.end, lifetimes.span, NEVER)
    is_sized = np.isin(allocations.bytes, persistent)
    # If a pass leaves gradients alive, the other blocks at its end are intermediate results.
    leaves_gradients = lifetimes.span[outlives_backward(run) & is_sized & ~is_workspace]
    at_end &= ~np.isin(lifetimes.span, leaves_gradients)
    found: Mask = (lifetimes.phase == BACKWARD) & at_end & is_sized & ~_is_initial_gradient(run)
    return found


def _is_initial_gradient(run: RunIndex) -> Mask:
    """Selects the initial gradients of a backward pass, which are allocated before any node."""
    if run.trace.has(Evidence.OPERATORS):
        return ~run.usage.made_by(run.autograd.node >= 0)
    return run.usage.made_under(INITIAL_GRADIENTS)
