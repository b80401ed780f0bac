"""How much work a simulation does after the script's first steps. docs/simulate.md states it."""

from dataclasses import dataclass
from typing import NamedTuple

STEPS_WITHOUT_AN_END = 1_000_000  # how long a loop with no end is taken to run


class Cost(NamedTuple):
    units: int = 0  # of operators, or of batches
    seconds: float = 0

    def plus(self, now: "Cost", since: "Cost") -> "Cost":
        return Cost(
            self.units + now.units - since.units, self.seconds + now.seconds - since.seconds
        )


@dataclass(frozen=True)
class Budget:
    """`seconds` limits the whole. The other limits are for one loop or one loader."""

    seconds: float

    OPERATORS_TO_REPEAT, OPERATORS_TO_REPEAT_INFERENCE, OPERATORS_TO_FOLLOW = 5_000, 20_000, 100_000
    BATCHES_TO_CHECK = 20_000  # while they are all alike

    def seconds_for_data(self, is_varied: bool) -> float:
        """For loading batches in search of a larger one."""
        return self.seconds * (0.1 if is_varied else 0.01)

    def allows_repeating(self, spent: Cost, trains: bool) -> bool:
        """Whether iterations that show nothing new are still simulated. A small job runs whole."""
        most = self.OPERATORS_TO_REPEAT if trains else self.OPERATORS_TO_REPEAT_INFERENCE
        return spent.units < most and spent.seconds < self.seconds * 0.03

    def allows_finishing(self, spent: Cost, seconds_needed: float) -> bool:
        """Whether a loop whose input grows in every iteration is simulated to its end."""
        return spent.seconds + seconds_needed < self.seconds * 0.5

    def allows_following(self, spent: Cost) -> bool:
        """Whether iterations are still simulated while their memory grows, or varies for no reason
        that can be seen."""
        return spent.units < self.OPERATORS_TO_FOLLOW and spent.seconds < self.seconds * 0.1
