"""The pass for memory that carries weights and gradients between ranks."""

from memprof.graph.matching import in_scope, ops_named, under
from memprof.graph.phases import BACKWARD
from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.inference.rules.statements import stated_gradients
from memprof.inference.rules.without_ids.gradients import left_like_a_weight
from memprof.semantics.distributed import ALL_REDUCE, DDP_BUCKETING, DDP_FILE, FSDP_STAGING
from memprof.trace import Category, Mask, pick


def find_communication(run: RunIndex, labels: Labels) -> Labels:
    """It goes ahead of the statements, since a module lists a weight that FSDP has gathered as its
    parameter. What the optimizer reads is left alone: a reduced shard, or a bucket whose views
    are the gradients, is the only copy of them."""
    is_gradient = stated_gradients(run) | run.usage.in_update
    is_staged = made_by_fsdp(run) & ~is_gradient
    if is_staged.any() and not run.has_flow:  # nothing shows what the optimizer reads
        is_staged &= ~left_like_a_weight(run)
    return labels.give(
        Category.COMMUNICATION,
        "made by FSDP to gather or reduce",
        is_staged,
    ).give(
        Category.COMMUNICATION,
        "a bucket that backward reduces across ranks",
        (_reduced_in_backward(run) | made_as_bucket(run)) & ~is_gradient,
    )


def made_by_fsdp(run: RunIndex) -> Mask:
    return in_scope(run.trace, FSDP_STAGING, run.trace.allocations.start)


def made_as_bucket(run: RunIndex) -> Mask:
    trace = run.trace
    by_ddp_itself = under(trace, DDP_BUCKETING) & trace.strings.where(
        trace.frames.file, DDP_FILE.match
    )
    return pick(by_ddp_itself, trace.allocations.frame, False) & run.lifetimes.outlives_span


def _reduced_in_backward(run: RunIndex) -> Mask:
    """What backward makes and then reduces is a gradient. A bucket was there before."""
    reduces = ops_named(run.trace, ALL_REDUCE) & (run.phases.of_op == BACKWARD)
    found: Mask = run.usage.used_by(reduces) & (run.lifetimes.phase != BACKWARD)
    return found
