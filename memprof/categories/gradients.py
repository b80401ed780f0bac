"""Rules for gradients, and for the memory that exchanges them between ranks."""

import numpy as np

from memprof.categories.facts import ZERO_GRAD, Facts
from memprof.categories.layers import leaf_sizes
from memprof.graph.phases import BACKWARD
from memprof.graph.places import in_scope, under
from memprof.trace import NEVER, Category, Evidence, Mask, pick
from memprof.trace.shapes import BLOCK_SLACK

_FSDP_STAGING = r"(FSDP::|FullyShardedDataParallel\._)(?!root_pre_forward|cast_forward_inputs)"


def stated(facts: Facts) -> Mask:
    """A sparse gradient's indices are the batch itself."""
    indices = facts.used_in(facts.uses.argument == facts.strings.find("indices")) & facts.is_run
    return facts.stated(Category.GRADIENT) & ~indices


def fsdp_staging(facts: Facts) -> Mask:
    """The one exception is the reduced gradient, which FSDP leaves behind for the optimizer."""
    staged = in_scope(facts.trace, _FSDP_STAGING, facts.blocks.start)
    return staged & ~facts.is_stepped & ~(left_by_backward(facts) & (not facts.has_flow))


def buckets(facts: Facts) -> Mask:
    """A bucket that the optimizer reads holds the gradients themselves, as views."""
    reduces = facts.strings.where(facts.ops.name, lambda name: name.startswith("c10d::allreduce"))
    reduced = facts.used_by(reduces & (facts.phases.of_op == BACKWARD)) & (facts.phase != BACKWARD)
    found: Mask = (reduced | rebuilt_buckets(facts)) & ~facts.is_stepped
    return found


def rebuilt_buckets(facts: Facts) -> Mask:
    """DDP makes its buckets as it is built, and again before its second forward pass."""
    frames = facts.trace.frames
    own = facts.strings.where(frames.file, lambda file: file.endswith("nn/parallel/distributed.py"))
    own &= under(facts.trace, r"parallel/distributed\.py$", "(_pre_forward|_ddp_init_helper)$")
    return facts.made_under(own) & facts.outlives_run


def accumulated(facts: Facts) -> Mask:
    """AccumulateGrad either keeps the gradient it is given, or adds it to the one it has."""
    leaves = facts.autograd.accumulates
    kept = (facts.used_by(leaves) | facts.made_by(leaves)) & facts.outlives_run
    found: Mask = (kept & (facts.phase == BACKWARD)) | (facts.written_by(leaves) & facts.is_old)
    return found


def stepped(facts: Facts) -> Mask:
    """Made or reduced by backward, and then read by the optimizer."""
    in_backward = facts.phases.of_op == BACKWARD
    filled = (facts.phase == BACKWARD) | (facts.written_by(in_backward) & ~facts.is_run)
    found: Mask = filled & facts.is_stepped
    return found


def cleared(facts: Facts) -> Mask:
    zeroes = in_scope(facts.trace, ZERO_GRAD, facts.ops.start)
    found: Mask = facts.written_by(zeroes) | (
        facts.is_old & in_scope(facts.trace, ZERO_GRAD, facts.blocks.end)
    )
    return found


def left_by_backward(facts: Facts) -> Mask:
    """A backward pass frees all that it makes, except gradients and kernels' workspaces."""
    left = (facts.phase == BACKWARD) & facts.outlives_run & ~facts.is_saved
    left &= ~facts.made_by(facts.keeps_graph | facts.recomputes)
    left &= ~_is_seed(facts)
    if facts.has_flow:
        is_workspace = (facts.blocks.tensor < 0) & (facts.blocks.end == NEVER)
        chosen: Mask = left & ~(is_workspace & ~facts.on_cpu)
        return chosen
    sizes = np.sort(leaf_sizes(facts))
    if len(sizes):
        below = pick(sizes, np.searchsorted(sizes, facts.blocks.bytes, "right") - 1, 0)
        left &= facts.on_cpu | (facts.blocks.bytes - below <= BLOCK_SLACK)
    found: Mask = left
    return found


def ends_backward(facts: Facts) -> Mask:
    """In a snapshot, gradients that are cleared at once seem to die inside their pass. They are
    what is alive at its last request and has the size of a block that lived all through it."""
    blocks, runs = facts.blocks, facts.phases.runs
    if Evidence.OPERATORS in facts.trace.evidence:
        return np.zeros(facts.count, bool)
    lasting = blocks.bytes[facts.is_lasting & (blocks.end == NEVER)]
    at_end = blocks.end > pick(runs.end, facts.run, NEVER)
    found: Mask = (
        (facts.phase == BACKWARD) & at_end & np.isin(blocks.bytes, lasting) & ~_is_seed(facts)
    )
    return found


def _is_seed(facts: Facts) -> Mask:
    """The ones that backward starts from, which are made ahead of any node."""
    if Evidence.OPERATORS in facts.trace.evidence:
        return ~facts.made_by(facts.autograd.node >= 0)
    return facts.made_under(under(facts.trace, r"torch/autograd/", "_make_grads$"))
