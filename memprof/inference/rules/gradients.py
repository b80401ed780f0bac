"""The pass for gradients that no one has stated."""

from memprof.graph.matching import in_scope
from memprof.graph.phases import BACKWARD
from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.semantics.autograd import SEEDING
from memprof.semantics.optimizers import ZERO_GRAD
from memprof.trace import NEVER, Category, Evidence, Mask
from memprof.trace.columns import mask_of


def find_gradients(run: RunIndex, labels: Labels) -> Labels:
    """A backward pass exists to leave gradients behind, and frees all else that it makes. The
    graph shows those that AccumulateGrad stores. `autograd.grad` and FSDP go around it, and a
    recording may start or end between the passes, so the other rules take whichever end of a
    gradient's life was seen."""
    allocations = run.trace.allocations
    may_be_workspace = (allocations.tensor < 0) & (allocations.end == NEVER) & ~run.lifetimes.on_cpu
    return (
        labels.give(Category.GRADIENT, "kept or added to by AccumulateGrad", _accumulated(run))
        .give(Category.GRADIENT, "filled by backward and read by the optimizer", _stepped(run))
        .give(Category.GRADIENT, "cleared by zero_grad", cleared(run))
        .give(
            Category.GRADIENT, "made by backward and alive after it", left(run) & ~may_be_workspace
        )
    )


def cleared(run: RunIndex) -> Mask:
    """Filled with zeros there, or old and freed there."""
    trace = run.trace
    is_zeroed = run.usage.written_by(in_scope(trace, ZERO_GRAD, trace.ops.start))
    return is_zeroed | (
        run.lifetimes.is_preexisting & in_scope(trace, ZERO_GRAD, trace.allocations.end)
    )


def left(run: RunIndex) -> Mask:
    """Made by backward and alive after it, and no part of a graph for a later pass."""
    is_for_later = run.is_saved | run.usage.made_by(run.nested.keeps_graph | run.nested.recomputes)
    outlives = (run.lifetimes.phase == BACKWARD) & run.lifetimes.outlives_span
    found: Mask = outlives & ~is_for_later & ~is_seed(run)
    return found


def is_seed(run: RunIndex) -> Mask:
    """The ones that backward starts from, which are made ahead of any node."""
    if run.trace.has(Evidence.OPERATORS):
        return ~run.usage.made_by(run.autograd.node >= 0)
    return run.usage.made_under(SEEDING)


def _accumulated(run: RunIndex) -> Mask:
    """A reentrant checkpoint's input is a leaf too, but its gradient dies inside the pass."""
    lifetimes = run.lifetimes
    _, stored, _ = run.arrivals
    lasts = lifetimes.is_preexisting | ((lifetimes.phase == BACKWARD) & lifetimes.outlives_span)
    found: Mask = mask_of(stored, len(lasts)) & lasts
    return found


def _stepped(run: RunIndex) -> Mask:
    usage = run.usage
    is_written = usage.written_by(run.phases.of_op == BACKWARD) & ~usage.in_forward
    found: Mask = ((run.lifetimes.phase == BACKWARD) | is_written) & usage.in_update
    return found
