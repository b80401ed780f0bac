"""A snapshot's old blocks, by the stacks that they carry."""

import numpy as np

from memprof.graph.phases import BACKWARD, FORWARD, from_engine
from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.semantics import marks
from memprof.semantics.scratch import BLAS_WORKSPACES, MOST_WORKSPACES, USUAL_WORKSPACE
from memprof.trace import NEVER, Category, Evidence, Mask, pick
from memprof.trace.columns import group_ids, run_starts, within_quota


def infer_workspaces(run: RunIndex, labels: Labels) -> Labels:
    """One of their sizes is odd enough to tell. The others are powers of two, and count only for a
    block that comes right after a product's result, stays, and has none like it."""
    made = run.trace.allocations
    stays = (made.end == NEVER) & ~run.lifetimes.on_cpu
    kind, _ = group_ids(made.device, made.bytes, made.frame)
    is_alone = np.bincount(kind)[kind] == 1
    kind, kinds = group_ids(made.device, made.bytes)
    is_alone &= np.bincount(kind[stays], minlength=len(kinds))[kind] <= MOST_WORKSPACES
    follows = (
        ~run_starts(made.frame)
        & ~run.lifetimes.is_preexisting
        & np.isin(run.lifetimes.phase, (FORWARD, BACKWARD))
    )
    is_likely = np.isin(made.bytes, BLAS_WORKSPACES) & is_alone & follows
    found = stays & ((made.bytes == USUAL_WORKSPACE) | is_likely)
    return labels.give(Category.TEMPORARY, "the workspace of a math library", found)


def infer_by_stacks(run: RunIndex, labels: Labels) -> Labels:
    """A snapshot may have no history, or one that has wrapped, and still say where each live block
    was made. Backward's thread has no Python stack."""
    made, lifetimes, made_under = run.trace.allocations, run.lifetimes, run.usage.made_under
    if run.trace.has(Evidence.OPERATORS):
        return labels
    is_preexisting = labels.missing & lifetimes.is_preexisting
    is_weight = labels.of(Category.PARAMETER) & lifetimes.is_preexisting
    # If the weights have stacks, then stacks were on for all that came later.
    has_stacks = is_weight.any() and (made.frame[is_weight] >= 0).all()
    in_backward = pick(from_engine(run.trace), made.frame, False)
    in_backward |= (made.frame < 0) & has_stacks & lifetimes.is_never_freed
    in_backward &= is_preexisting
    in_forward = is_preexisting & made_under(marks.MODULE_CODE)
    gradients = _one_for_each(run, in_backward & ~in_forward, is_weight)
    return (
        labels.give(Category.ACTIVATION, "made by a forward pass", in_forward)
        .give(Category.GRADIENT, "made by backward, and sized like a weight", gradients)
        .give(
            Category.AUTOGRAD_DETAIL,
            "made by backward and not a gradient",
            in_backward & (made.frame >= 0),
        )
    )


def _one_for_each(run: RunIndex, candidates: Mask, is_weight: Mask) -> Mask:
    made = run.trace.allocations
    size, sizes = group_ids(made.device, made.bytes)
    quota, rows = np.bincount(size[is_weight], minlength=len(sizes)), np.flatnonzero(candidates)
    return within_quota(size, rows, quota)
