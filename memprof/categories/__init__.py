"""Labelling allocations. `rules.RULES` is the ordered list, and `label` gives a `Ledger`."""

from memprof.categories.labelling import label
from memprof.categories.ledger import Ledger, Rows

__all__ = ["Ledger", "Rows", "label"]
