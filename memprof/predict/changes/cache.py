"""Turns the key-value cache of transformers off."""

from dataclasses import replace

import numpy as np

from memprof.graph.matching import ops_named
from memprof.predict.step import HeldBy, Step
from memprof.semantics.operators import BATCHED_PRODUCT
from memprof.trace import pick
from memprof.trace.columns import mask_of


def drop_cache(step: Step) -> Step:
    """An empty cache copies each key and value, and holds the copy. Without the cache, the copy's
    row stands in for the original, which only variables and autograd hold. A cache that an earlier
    pass filled is left alone."""
    table, holds = step.facts.table, step.holds
    copied = step.copy_of[holds.tensor]
    original = pick(step.facts.cached_original, copied)
    in_variable = pick(step.facts.release_times[1], copied)
    is_cached = (original >= 0) & (holds.by == HeldBy.PROGRAM)
    holds = holds.replace(end=np.where(is_cached, np.minimum(holds.end, in_variable), holds.end))

    # A slice of a fused projection keeps the whole projection alive, unless a matmul copies it.
    node, size = table.run_index.autograd.node, step.facts.requested
    multiplies = mask_of(node[ops_named(table.trace, BATCHED_PRODUCT)], len(node))
    is_copied = mask_of(holds.tensor[pick(multiplies, holds.node, False)], len(step.tensors))
    is_slice = (original >= 0) & (size[original] > size[copied]) & ~is_copied[holds.tensor]
    holds = holds.replace(tensor=np.where(is_slice, original, holds.tensor))
    skipped = np.unique(step.holds.tensor[is_slice])  # these keep their rows, for labels
    return replace(step, holds=holds).with_holds(skipped, HeldBy.USE, step.tensors.start[skipped])
