"""Finds the workspaces that cuBLAS and similar libraries keep on an accelerator."""

import numpy as np

from memprof.graph.matching import ops_named
from memprof.graph.phases import BACKWARD
from memprof.graph.run_index import RunIndex
from memprof.semantics.operators import ANY_PRODUCT, MAY_USE_BLAS
from memprof.semantics.scratch import BLAS_WORKSPACES
from memprof.trace import NONE, Mask, pick
from memprof.trace.columns import group_ids, join, mask_of
from memprof.trace.shapes import BLOCK_SLACK, element_counts


def workspaces_of_calls(run: RunIndex) -> Mask:
    """Selects the workspaces that are freed after one call. From torch 2.15, every matmul allocates
    one, whereas only some matmuls copy an operand."""
    made = run.trace.allocations
    in_matmul = run.usage.made_by(ops_named(run.trace, ANY_PRODUCT)) & ~run.lifetimes.on_cpu
    matmuls = len(np.unique(made.op[in_matmul]))
    for size in BLAS_WORKSPACES:
        fits = (made.bytes >= size) & (made.bytes <= size + BLOCK_SLACK)
        found: Mask = in_matmul & run.lifetimes.is_scratch & fits
        if len(np.unique(made.op[found])) > 0.9 * matmuls:
            return found
    return np.zeros(len(made), bool)


def workspaces(run: RunIndex) -> Mask:
    """Selects the persistent workspaces, which a thread's first matmul of each kind may allocate.
    Such a block is never freed, used or held, is not a cast of an operand, and later matmuls leave
    no block like it."""
    made, ops, uses = run.trace.allocations, run.trace.ops, run.trace.uses
    is_matmul = ops_named(run.trace, MAY_USE_BLAS)
    is_kept = (
        run.lifetimes.is_never_freed
        & ~run.lifetimes.on_cpu
        & ~run.usage.is_mentioned
        & run.has_tensor_ids
    )
    is_kept &= run.usage.made_by(is_matmul) & ~mask_of(run.trace.holds.allocation, len(made))
    is_kept &= made.tensor == NONE
    if not is_kept.any():
        return np.zeros(len(made), bool)
    # Backward has a thread of its own.
    kind, _ = group_ids(ops.name, ops.thread, run.phases.of_op == BACKWARD)
    matmuls = np.flatnonzero(is_matmul)
    is_first = run.usage.made_by(mask_of(matmuls[group_ids(kind[matmuls])[1]], len(ops)))
    alike, _ = group_ids(pick(kind, made.op), made.bytes)
    found = np.flatnonzero(is_kept & is_first & ~np.isin(alike, alike[is_kept & ~is_first]))
    own, use = join(made.op[found], uses.op)
    is_cast = made.bytes[found[own]] == 2 * element_counts(run.strings, uses.shape[use])
    return mask_of(np.setdiff1d(found, found[own[is_cast]]), len(made))
