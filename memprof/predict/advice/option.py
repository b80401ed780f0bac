"""One thing to advise, or several that go together."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from memprof.predict.advice.code import Code
from memprof.predict.change import Change
from memprof.predict.step import Step


class Cost(IntEnum):
    FREE = 0
    TIME = 1
    TRAINING = 2  # the model learns differently


@dataclass(frozen=True)
class Option:
    title: str
    cost: Cost
    code: Code
    change: Change = field(default_factory=Change)
    edits: tuple[Callable[[Step], Step], ...] = ()  # to the script, for which `what_if` has no name

    @property
    def effect(self) -> Hashable:
        """Equal for two that do the same, whatever they are called."""
        return self.change, self.edits

    def apply(self, step: Step) -> Step:
        for edit in self.edits:
            step = edit(step)
        return self.change.apply(step)


def combine_options(options: Sequence[Option]) -> Option:
    return Option(
        "; ".join(each.title for each in options),
        max((each.cost for each in options), default=Cost.FREE),
        sum((each.code for each in options), Code()),
        Change.combine([each.change for each in options]),
        tuple(edit for each in options for edit in each.edits),
    )
