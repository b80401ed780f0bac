"""`Argument`, the record that declares one argument of `what_if`, and `Change`, their values.

Nothing here knows an argument by name. `arguments.py` has the records.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import TYPE_CHECKING, Any

from memprof.errors import InputError
from memprof.predict.step import Step

if TYPE_CHECKING:
    from memprof.predict.advice.evaluator import Evaluator
    from memprof.predict.advice.option import Proposal


class Stage(IntEnum):
    """The order in which changes are applied. Within a stage, it is the order of `ARGUMENTS`."""

    SIZES = auto()  # first, so that tensors which later stages copy have their new sizes
    GRAPHS = auto()  # which passes build an autograd graph
    LIFETIMES = auto()  # what autograd and `.grad` keep alive
    KERNEL_SCRATCH = auto()
    SHARDING = auto()
    OPTIMIZER = auto()  # after sharding, so that the state has the shards' sizes
    PASSES = auto()  # last, so that the repeated passes include every other change


@dataclass(frozen=True)
class Advice:
    """How `suggest()` treats an argument.

    Attributes:
        dtype: The dtype of the argument's column in the suggestions.
        propose: Returns the options to try. May raise `EvidenceError` if the trace supports none.
            Leave it out if only other proposals or the findings' fixes set this argument.
        plan_order: A plan uses the options of a higher order only if all lower ones together do
            not fit. Free options are always used first.
        to_cell: Converts a value for the column.
        has_caveats: False if the suggested code rules out the caveats that `what_if` gives.
    """

    dtype: str
    propose: "Callable[[Evaluator], Proposal] | None" = None
    plan_order: int = 0
    to_cell: Callable[[Any], Any] = lambda value: value
    has_caveats: bool = True


@dataclass(frozen=True)
class Argument:
    """One argument of `what_if`.

    Attributes:
        name: The keyword. Saved files contain it, so it must never change.
        default: The value that changes nothing.
        parse: Returns the hashable, normalised form of a user's value, or raises `InputError`.
            It must also accept its own result after a round trip through JSON.
        apply: For each stage, a function `(step, value) -> Step`. Not called for the default.
        also_reads: Other arguments whose values `apply` and `conflict` receive after `value`.
        conflict: Returns an error message if `value` cannot be used with those other values.
        combine: Merges the values of an earlier and a later `what_if`. By default the later wins.
        format: Spells a value in notes.
        advice: Leave it out if `suggest()` never sets this argument.
    """

    name: str
    default: Any
    parse: Callable[[Any], Any]
    apply: Mapping[Stage, Callable[..., Step]]
    also_reads: tuple[str, ...] = ()
    conflict: Callable[..., str | None] | None = None
    combine: Callable[[Any, Any], Any] = lambda earlier, later: later
    format: Callable[[Any], str] = repr
    advice: Advice | None = None


ARGUMENTS: dict[str, Argument] = {}  # in the order of `what_if`'s signature


def register(*arguments: Argument) -> None:
    ARGUMENTS.update((each.name, each) for each in arguments)


class Change:
    """An immutable set of values for the arguments of `what_if`.

    The constructor takes values that are already normalised. Use `of` for a user's.
    """

    def __init__(self, **values: Any) -> None:
        _require_known(values)
        self._values = {
            name: values[name]
            for name, argument in ARGUMENTS.items()
            if name in values and values[name] != argument.default
        }
        for each in self._given():
            if each.conflict and (message := each.conflict(*self._inputs(each))):
                raise InputError(message)

    @classmethod
    def of(cls, *positional: Any, **named: Any) -> "Change":
        """Validates a user's values. Raises `InputError` for a bad value or combination."""
        values = dict(zip(list(ARGUMENTS)[: len(positional)], positional, strict=True)) | named
        _require_known(values)
        return cls(**{name: ARGUMENTS[name].parse(value) for name, value in values.items()})

    @classmethod
    def combine(cls, changes: Sequence["Change"]) -> "Change":
        """Merges changes in order, by each argument's `combine`."""
        values: dict[str, Any] = {}
        for change in changes:
            for name, value in change._values.items():
                merge = ARGUMENTS[name].combine
                values[name] = merge(values[name], value) if name in values else value
        return cls(**values)

    def arguments(self) -> dict[str, Any]:
        """Returns the values that differ from their defaults."""
        return dict(self._values)

    def apply(self, step: Step) -> Step:
        for stage in Stage:
            for each in self._given():
                if stage in each.apply:
                    step = each.apply[stage](step, *self._inputs(each))
        return step

    def _given(self) -> list[Argument]:
        return [ARGUMENTS[name] for name in self._values]

    def _inputs(self, argument: Argument) -> list[Any]:
        return [self[name] for name in (argument.name, *argument.also_reads)]

    def __getitem__(self, name: str) -> Any:
        return self._values.get(name, ARGUMENTS[name].default)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Change) and self._values == other._values

    def __hash__(self) -> int:
        return hash(tuple(self._values.items()))

    def __repr__(self) -> str:
        return f"Change({self})"

    def __str__(self) -> str:
        parts = (f"{each.name}={each.format(self[each.name])}" for each in self._given())
        return ", ".join(parts) or "no change"


def _require_known(values: Mapping[str, Any]) -> None:
    if unknown := sorted(values.keys() - ARGUMENTS.keys()):
        raise TypeError(f"what_if has no argument {unknown[0]!r}")
