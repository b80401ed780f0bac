"""Rules for earlier blocks of which only the size is known.

A gradient is as large as its weight, and so is each tensor of most optimizers' state.
"""

import numpy as np

from memprof.categories.facts import Facts
from memprof.trace import NEVER, Category, Ints, Mask
from memprof.trace.columns import greatest, group_ids, marked, rank_in_group
from memprof.trace.nesting import covered

_MOST_STATE_TENSORS = 3  # AMSGrad


def old_gradients(facts: Facts) -> Mask:
    freed = _unexplained(facts) & ~_lasts(facts) & (facts.freeing_node < 0)
    return _quota(facts, freed, 1, Category.GRADIENT)


def old_weights(facts: Facts) -> Mask:
    return _quota(facts, _unexplained(facts) & _lasts(facts), 1, Category.PARAMETER)


def old_state(facts: Facts) -> Mask:
    """With no optimizer's step in sight, the further blocks might as well be gradients."""
    candidates = _unexplained(facts) & _lasts(facts) & (len(facts.phases.updates) > 0)
    return _quota(facts, candidates, _MOST_STATE_TENSORS, Category.OPTIMIZER_STATE)


def _lasts(facts: Facts) -> Mask:
    """Never freed, or replaced by an optimizer that does not update in place."""
    updates, end = facts.phases.updates, facts.blocks.end
    lasts: Mask = (end == NEVER) | covered(updates.start, updates.end, end)
    return lasts


def _unexplained(facts: Facts) -> Mask:
    unexplained: Mask = facts.is_old & ~facts.is_mentioned & (facts.category < 0)
    return unexplained


def _quota(facts: Facts, candidates: Mask, multiple: int, category: Category) -> Mask:
    """Of each size, `multiple` times as many as one backward pass left gradients."""
    if not candidates.any():
        return candidates
    size, kinds = group_ids(facts.blocks.device, facts.blocks.bytes)
    made = facts.labelled(Category.GRADIENT) & ~facts.is_old
    group, first = group_ids(size[made], facts.run[made])
    allowed: Ints = multiple * greatest(size[made][first], np.bincount(group), len(kinds), 0)
    allowed -= np.bincount(size[facts.labelled(category) & facts.is_old], minlength=len(kinds))
    rows = np.flatnonzero(candidates)
    rows = rows[np.argsort(-facts.blocks.end[rows], kind="stable")]  # the longest lived first
    return marked(rows[rank_in_group(size[rows]) < allowed[size[rows]]], facts.count)
