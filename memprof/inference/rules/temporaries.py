"""The passes for memory that one operator, one optimizer step or a math library needs internally.

Nothing else uses a temporary, so its lifetime is the only evidence. Optimizer state is labelled
before `TEMPORARIES` runs, so everything else that a step allocates is a temporary.
"""

import numpy as np

from memprof.graph.phases import BACKWARD, FORWARD, OPTIMIZER
from memprof.inference.rules.rule import Pass, Rule, RuleContext, Traces
from memprof.semantics.scratch import BLAS_WORKSPACES, DEFAULT_BLAS_WORKSPACE, MAX_WORKSPACES
from memprof.trace import NEVER, Category, Evidence, Mask
from memprof.trace.columns import group_ids, run_starts
from memprof.trace.shapes import MAX_ITEM_SIZE


def _freed_inside_operator(context: RuleContext) -> Mask:
    return context.run.lifetimes.is_scratch


def _wrapped_numbers(context: RuleContext) -> Mask:
    """`x * 2` puts the 2 in a tensor just before the operator starts."""
    run = context.run
    allocations, starts = run.trace.allocations, run.trace.ops.start
    second_next = np.append(starts, [NEVER, NEVER])[np.searchsorted(starts, allocations.start) + 1]
    is_outside_op = (
        (allocations.op < 0) & ~run.lifetimes.is_preexisting & (run.trace.has(Evidence.OPERATORS))
    )
    found: Mask = (
        is_outside_op & (allocations.end < second_next) & (allocations.bytes <= MAX_ITEM_SIZE)
    )
    return found & ~run.is_saved


def _step_temporaries(context: RuleContext) -> Mask:
    found: Mask = (context.run.lifetimes.phase == OPTIMIZER) & ~context.run.is_saved
    return found


def _workspaces_by_size(context: RuleContext) -> Mask:
    """The usual workspace size is distinctive. The other sizes are powers of two, and count only
    for a block that directly follows a matmul's result, is never freed, and has no block like
    it."""
    run = context.run
    made = run.trace.allocations
    is_kept = (made.end == NEVER) & ~run.lifetimes.on_cpu
    if not np.isin(made.bytes[is_kept], BLAS_WORKSPACES).any():
        return is_kept & (made.bytes == DEFAULT_BLAS_WORKSPACE)  # type: ignore[no-any-return]
    kind, _ = group_ids(made.device, made.bytes, made.frame)
    is_alone = np.bincount(kind)[kind] == 1
    kind, kinds = group_ids(made.device, made.bytes)
    is_alone &= np.bincount(kind[is_kept], minlength=len(kinds))[kind] <= MAX_WORKSPACES
    follows = (
        ~run_starts(made.frame)
        & ~run.lifetimes.is_preexisting
        & np.isin(run.lifetimes.phase, (FORWARD, BACKWARD))
    )
    is_likely = np.isin(made.bytes, BLAS_WORKSPACES) & is_alone & follows
    found: Mask = is_kept & ((made.bytes == DEFAULT_BLAS_WORKSPACE) | is_likely)
    return found


WORKSPACES_WITHOUT_IDS = Pass(
    "workspaces",
    Traces.WITHOUT_IDS,
    (Rule(Category.TEMPORARY, "the workspace of a math library", _workspaces_by_size),),
)

TEMPORARIES = Pass(
    "temporaries",
    Traces.ALL,
    (
        Rule(
            Category.TEMPORARY,
            "freed inside the operator that allocated it",
            _freed_inside_operator,
        ),
        Rule(
            Category.TEMPORARY,
            "a Python number wrapped in a tensor for one operator",
            _wrapped_numbers,
        ),
        Rule(Category.TEMPORARY, "a temporary of the optimizer step", _step_temporaries),
    ),
)
