"""`Labels`: the categories that the rules have assigned so far."""

from dataclasses import dataclass

import numpy as np

from memprof.trace import NONE, Category, Ints, Mask, pick


@dataclass(frozen=True, eq=False)
class Labels:
    """Immutable, so a rule can affect later rules only through the allocations that it labels."""

    rule: Ints  # for each allocation, the position of the rule that labelled it, or NONE
    categories: tuple[Category, ...] = ()  # the category of each rule that has run

    @classmethod
    def none(cls, count: int) -> "Labels":
        return cls(np.full(count, NONE))

    @property
    def missing(self) -> Mask:
        found: Mask = self.rule == NONE
        return found

    def of(self, *categories: Category) -> Mask:
        is_wanted = np.array([each in categories for each in self.categories], bool)
        return pick(is_wanted, self.rule, False)

    def assign(self, category: Category, chosen: Mask) -> "Labels":
        """Returns new labels, with `category` on the `chosen` allocations that have none yet."""
        rule = np.where(chosen & self.missing, len(self.categories), self.rule)
        return Labels(rule, (*self.categories, category))
