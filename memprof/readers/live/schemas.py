"""Reads from an operator's schema the names of its arguments, and which it writes to."""

from functools import cache
from typing import Any, NamedTuple

import torch

from memprof.semantics.distributed import IN_PLACE_COLLECTIVES
from memprof.semantics.operators import UNDECLARED_WRITES


class Argument(NamedTuple):
    name: str | None
    writes: bool


@cache
def arguments(name: str, is_tensor: tuple[bool, ...]) -> list[Argument]:
    """The arguments of a call. The profiler omits the overload, so all that fit are tried."""
    fitting = [s.arguments for s in _schemas(name) if _fits(s.arguments, is_tensor)]
    if not fitting:
        return [Argument(None, False)] * len(is_tensor)
    in_place = bool(IN_PLACE_COLLECTIVES.match(name))
    return [
        Argument(choices[0].name, any(map(_writes, choices)) or (in_place and position == 0))
        for position, choices in enumerate(zip(*fitting, strict=True))
    ]


def _schemas(name: str) -> list[Any]:
    try:
        return list(torch._C._jit_get_schemas_for_operator(name)) if "::" in name else []
    except RuntimeError:  # not a qualified operator name
        return []


def _fits(declared: list[Any], is_tensor: tuple[bool, ...]) -> bool:
    if len(declared) != len(is_tensor):
        return False
    kinds = (str(argument.type) for argument in declared)
    return all("Tensor" in kind for kind, given in zip(kinds, is_tensor, strict=True) if given)


def _writes(argument: Any) -> bool:
    alias = argument.alias_info
    return (alias is not None and alias.is_write) or argument.name in UNDECLARED_WRITES
