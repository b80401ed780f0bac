"""`Labels`: what the passes have decided so far."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from memprof.trace import NONE, Category, Ints, Mask, pick


class Rule(NamedTuple):
    category: Category
    reason: str


@dataclass(frozen=True, eq=False)
class Labels:
    """It never changes, so a pass sees exactly what the passes before it gave."""

    rule: Ints  # for each allocation, an index into `rules`, or NONE
    rules: tuple[Rule, ...] = ()

    @classmethod
    def none(cls, count: int) -> "Labels":
        return cls(np.full(count, NONE))

    @property
    def missing(self) -> Mask:
        found: Mask = self.rule == NONE
        return found

    def of(self, *categories: Category) -> Mask:
        is_wanted = np.array([rule.category in categories for rule in self.rules], bool)
        return pick(is_wanted, self.rule, False)

    def give(self, category: Category, reason: str, chosen: Mask) -> "Labels":
        """With `category` on those of `chosen` that have no label yet."""
        rule = np.where(chosen & self.missing, len(self.rules), self.rule)
        return Labels(rule, (*self.rules, Rule(category, reason)))
