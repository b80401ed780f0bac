"""No key-value cache."""

from dataclasses import replace

import numpy as np

from memprof.graph.matching import ops_named
from memprof.predict.step import By, Step
from memprof.semantics.operators import BATCHED_PRODUCT, JOINS
from memprof.trace import NONE, Ints, pick
from memprof.trace.columns import greatest, group_ids, marked, total


def drop_cache(step: Step) -> Step:
    """A new cache copies each key and value, and holds the copy. Without it, the copy stands for
    its original, which variables and autograd hold. A cache from an earlier pass stays."""
    ledger, holds = step.facts.ledger, step.holds
    copied = step.like[holds.tensor]
    original = pick(_originals(step), copied)
    in_variable = pick(step.facts.let_go_at[1], copied)
    is_cached = (original >= 0) & (holds.by == By.PROGRAM)
    holds = holds.replace(end=np.where(is_cached, np.minimum(holds.end, in_variable), holds.end))

    # A slice of a fused projection holds the whole of it, unless a product has to copy it.
    node, size = ledger.structure.autograd.node, step.facts.requested
    multiplies = marked(node[ops_named(ledger.trace, BATCHED_PRODUCT)], len(node))
    is_copied = marked(holds.tensor[pick(multiplies, holds.node, False)], len(step.tensors))
    is_slice = (original >= 0) & (size[original] > size[copied]) & ~is_copied[holds.tensor]
    holds = holds.replace(tensor=np.where(is_slice, original, holds.tensor))
    unmade = np.unique(step.holds.tensor[is_slice])  # each keeps its row, for any label on it
    return replace(step, holds=holds).holding(unmade, By.USE, step.tensors.start[unmade])


def _originals(step: Step) -> Ints:
    """For each row that an empty cache made, what it is a copy of."""
    ledger = step.facts.ledger
    rows, uses, count = ledger.rows, ledger.trace.uses, len(ledger.trace.ops)
    parts = uses.take(rows.maker[uses.allocation] != uses.op)  # autocast mentions each again
    parts = parts.take(group_ids(parts.op, parts.allocation)[1])
    is_first = ops_named(ledger.trace, JOINS) & (total(parts.op, 1, count) == 1)
    is_copy = step.facts.is_cache & pick(is_first, rows.maker, False)
    return np.where(is_copy, pick(greatest(parts.op, parts.allocation, count), rows.maker), NONE)
