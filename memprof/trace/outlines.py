"""A function's outline: how its statements bind variables. It has names, but no source code."""

from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import msgspec

# Placeholders in `Statement.values` for the statement's result, and for that result's first item.
COMPUTED, FIRST_COMPUTED = "#", "#0"


class Effect(IntEnum):
    BINDS = 0  # assignment, and also `del`, which binds its names to nothing
    ADDS = 1  # to a container
    RETURNS = 2


class Statement(NamedTuple):
    first: int  # line numbers
    last: int
    branch: tuple[int, int]  # the lines of the innermost branch that it is in
    effect: Effect
    targets: list[list[str]]  # the names for each item that is unpacked
    values: list[list[str]]  # for each item of the value, the names or `name.field`s that it uses
    fields: list[str]  # the names of those items, if the value is an instance of a class
    repeats: bool  # it is in a loop and makes one call, so that each call is an iteration


def encode_outline(statements: list[Statement]) -> str:
    return msgspec.json.encode(statements).decode()


@lru_cache(maxsize=1024)
def parse_outline(text: str) -> list[Statement]:
    """Returns the statements in `text`, or an empty list if it is not a valid outline."""
    try:
        return msgspec.json.decode(text, type=list[Statement])
    except msgspec.MsgspecError:
        return []
