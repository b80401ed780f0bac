"""Counts a run's blocks by size, and matches unlabelled blocks to the tensors of the estimate."""

from enum import Enum

import numpy as np

from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.trace import NEVER, Category, Ints, Mask
from memprof.trace.columns import group_ids, scatter_max, within_quota
from memprof.trace.nesting import covered


class Role(Enum):
    """What the estimate takes a block to be."""

    TRAINED_WEIGHT = Category.PARAMETER, "has the size of a gradient"
    MASTER_WEIGHT = Category.PARAMETER, "the float32 copy of a half-precision weight"
    FROZEN_WEIGHT = Category.PARAMETER, "fits the pattern of the layers"
    FREED_GRADIENT = Category.GRADIENT, "of an earlier step, and freed during the recording"
    ACCUMULATED_GRADIENT = Category.GRADIENT, "of an earlier step, and added to by backward"
    GRADIENT_BY_STACK = Category.GRADIENT, "of an earlier step, with the stack of a backward pass"
    SHORT_LIVED_GRADIENT = Category.GRADIENT, "new, and cleared right after backward"
    INCOMING_GRADIENT = Category.AUTOGRAD_DETAIL, "new, and added to an accumulated gradient"
    STATE = Category.OPTIMIZER_STATE, "has the size of its weight"
    MASTER_STATE = Category.OPTIMIZER_STATE, "float32, for a half-precision weight"

    @property
    def category(self) -> Category:
        return self.value[0]


class Blocks:
    """The allocations of a run, grouped by device and size. A count is an array with an entry for
    each group. `labels` includes the roles assigned so far, so no block is matched twice."""

    def __init__(self, run: RunIndex, labels: Labels) -> None:
        allocations, updates = run.trace.allocations, run.phases.updates
        self._run, self.labels = run, labels
        self.roles: dict[Role, Mask] = {}
        self.group, first = group_ids(allocations.device, allocations.bytes)
        self.device, self.bytes = allocations.device[first], allocations.bytes[first]
        # Of these blocks, nothing is known but the size and the lifetime.
        self.is_anonymous = run.lifetimes.is_preexisting & ~run.usage.is_mentioned
        # An optimizer that does not update in place frees the weights and state that it replaces.
        self.persists = (allocations.end == NEVER) | covered(
            updates.start, updates.end, allocations.end
        )

    def count(self, chosen: Mask) -> Ints:
        return np.bincount(self.group[chosen], minlength=len(self.bytes))

    def count_preexisting(self, category: Category) -> Ints:
        return self.count(self.labels.of(category) & self._run.lifetimes.is_preexisting)

    def most_in_one_pass(self, chosen: Mask) -> Ints:
        """Counts the most `chosen` blocks that a single phase span allocated."""
        in_pass, first = group_ids(self.group[chosen], self._run.lifetimes.span[chosen])
        return scatter_max(self.group[chosen][first], np.bincount(in_pass), len(self.bytes), 0)

    def assign(self, role: Role, chosen: Mask) -> None:
        self.roles[role] = chosen & self.labels.missing
        self.labels = self.labels.assign(role.category, chosen)

    def match(self, role: Role, candidates: Mask, count: Ints, by_first_free: bool = False) -> None:
        """Assigns `role` to up to `count` unlabelled candidates of each size. It prefers the blocks
        that are freed last, or with `by_first_free` the blocks that are freed first."""
        rows = np.flatnonzero(candidates & self.labels.missing)
        end = self._run.trace.allocations.end[rows]
        rows = rows[np.argsort(end if by_first_free else -end, kind="stable")]
        self.assign(role, within_quota(self.group, rows, count))

    def fill(self, role: Role, candidates: Mask, total: Ints, by_first_free: bool = False) -> None:
        """Like `match`, but `total` includes the preexisting blocks that have the category."""
        self.match(role, candidates, total - self.count_preexisting(role.category), by_first_free)
