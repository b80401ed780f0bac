"""The records that declare a labelling rule and a pass."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np

from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.inference.preexisting.estimate import PreexistingEstimate
from memprof.trace import Category, Mask


@dataclass(frozen=True, eq=False)
class RuleContext:
    """What a rule may read. None of it can be changed."""

    run: RunIndex
    labels: Labels  # assigned by the earlier rules
    estimate: PreexistingEstimate | None = None  # None for the passes of BEFORE_ESTIMATE

    def nothing(self) -> Mask:
        """Returns the mask that selects no allocation."""
        return np.zeros(len(self.run.trace.allocations), bool)


class Rule(NamedTuple):
    category: Category
    reason: str  # shown to users, and listed in docs/categories.md
    find: Callable[[RuleContext], Mask]  # selects allocations; those with a label keep it


class Traces(Enum):
    """The traces that a pass applies to. Only a trace with tensor ids has a data-flow graph."""

    ALL = "all"
    WITH_IDS = "with ids"
    WITHOUT_IDS = "without ids"


class Pass(NamedTuple):
    """Rules that rest on one argument, in the order in which they run."""

    name: str
    traces: Traces
    rules: tuple[Rule, ...]
