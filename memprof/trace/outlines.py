"""What a function's statements do to its variables. It holds names, and none of the code."""

from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import msgspec

# These stand in a value for what the statement computes, and for the first item of that.
COMPUTED, FIRST_COMPUTED = "#", "#0"


class Effect(IntEnum):
    BINDS = 0  # `del` binds nothing to its names
    ADDS = 1  # to a container
    RETURNS = 2


class Statement(NamedTuple):
    first: int  # lines
    last: int
    branch: tuple[int, int]  # the lines of the innermost branch that it is in
    effect: Effect
    targets: list[list[str]]  # the names for each item that is unpacked
    values: list[list[str]]  # and the names that go into each item of the value, or `name.field`
    fields: list[str]  # which name those items, if the value is an instance of a class
    repeats: bool  # it is in a loop and makes one call, so that each call is a turn


@lru_cache(maxsize=1024)
def gathered_on_a_condition(text: str) -> frozenset[str]:
    """The names that a lone statement under an `if` adds to a container. No operator shows whether
    it ran."""
    alone = (each for each in parse_outline(text) if each.branch == (each.first, each.last))
    return frozenset(
        source.partition(".")[0]
        for each in alone
        if each.effect is Effect.ADDS or any({*own} & {*each.values[0]} for own in each.targets)
        for source in each.values[0]
    )


def spell(statements: list[Statement]) -> str:
    return msgspec.json.encode(statements).decode()


@lru_cache(maxsize=1024)
def parse_outline(text: str) -> list[Statement]:
    """Empty if it is not one."""
    try:
        return msgspec.json.decode(text, type=list[Statement])
    except msgspec.MsgspecError:
        return []
