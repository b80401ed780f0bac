"""Treats a dict that gains a key in each step, or an object that gains an attribute, as one holder.
The search names each item separately, as `cache['k3']` or `box.k3`."""

import re
from collections.abc import Callable

import numpy as np

from memprof.analyses.findings.context import FindingContext
from memprof.analyses.findings.holders import ANY_ATTRIBUTE, HolderPath, holder_keys, main_holder
from memprof.analyses.growth import MIN_STEPS
from memprof.trace import BEFORE, NEVER, NONE, HoldKind, Ints, Mask, pick
from memprof.trace.columns import group_ids, scatter_max, scatter_min
from memprof.trace.names import ANY_ITEM

_STRING_KEY = re.compile(r"\['\w+'\]")
_LAST_ATTRIBUTE = re.compile(r"\.\w+$")


def container_keys(context: FindingContext, hold: Ints) -> Ints:
    """Returns `holder_keys`, but equal for all the items of such a dict or object."""
    keys, count = holder_keys(context, hold), len(context.trace.holds)
    for number, find in enumerate((_containers, _added_attributes), 1):
        container, is_item = find(context)
        keys = np.where(pick(is_item, hold, False), number * count + pick(container, hold), keys)
    return keys


def is_added_attribute(context: FindingContext, hold: Ints) -> Mask:
    """Marks the holds by an attribute that such an object gained."""
    return pick(_added_attributes(context)[1], hold, False)


def main_container(context: FindingContext, rows: Ints, hold: Ints) -> HolderPath | None:
    """Returns `main_holder`, but as `cache[*]` for such a dict, and `box.*` for such an object."""
    holder, holds = main_holder(context, rows, hold), context.trace.holds
    if holder is None:
        return None
    named = np.flatnonzero(holds.name == context.strings.find(holder.name))
    if is_added_attribute(context, named).any():
        expression = _any_attribute(holder.expression)
        name = holder.name.replace(holder.expression, expression, 1)
        return holder._replace(name=name, expression=expression, target="", detail=None)
    if _STRING_KEY.search(holder.expression) and _containers(context)[1][named].any():
        name, expression = _any_key(holder.name), _any_key(holder.expression)
        return holder._replace(name=name, expression=expression, target="")
    return holder


def _containers(context: FindingContext) -> tuple[Ints, Mask]:
    """Returns for each hold a key of its container, and whether new keys appear in that container
    in several iterations."""
    holds, container = context.trace.holds, _keys_by(context, _any_key)
    item, first = group_ids(holds.expression, holds.function)
    start = context.rows.start[holds.allocation]
    born = np.where(start == BEFORE, NONE, context.iteration_of(start))
    born = scatter_min(item, born, len(first), NEVER)
    is_keyed = context.strings.where(holds.expression[first], _STRING_KEY.search)
    return container, _gains_items(container, container[first][is_keyed], born[is_keyed])


def _added_attributes(context: FindingContext) -> tuple[Ints, Mask]:
    """Returns for each hold a key of the object that has it as an attribute, and whether it is one
    that the object gained, if it gains some in several iterations.

    Any object has several attributes. So one that is assigned again does not count, nor does a
    weight, or an earlier tensor that is still in use.
    """
    holds, rows = context.trace.holds, context.rows
    owner = _keys_by(context, _any_attribute)
    item, first = group_ids(holds.expression, holds.function)
    is_direct = np.isin(holds.grip, (HoldKind.TENSOR, HoldKind.TENSOR_WITH_GRAPH))
    is_direct &= context.strings.where(holds.expression, _LAST_ATTRIBUTE.search)
    held = item[is_direct], holds.allocation[is_direct], len(first)
    row = np.where(scatter_min(*held) == (last := scatter_max(*held)), last, NONE)
    may_be_added = ((rows.start > BEFORE) | context.is_untouched) & ~context.is_weight
    is_added = pick(may_be_added, row, False)
    is_new = is_added & (pick(rows.start, row) > BEFORE)
    born = context.iteration_of(rows.start[row[is_new]])
    return owner, _gains_items(owner, owner[first][is_new], born) & is_added[item]


def _keys_by(context: FindingContext, fold: Callable[[str], str]) -> Ints:
    """Returns a key that is equal for the holds of one function whose folded expressions are."""
    holds, codes = context.trace.holds, dict[str, int]()
    folded = context.strings.map(
        holds.expression, lambda text: codes.setdefault(fold(text), len(codes))
    )
    return group_ids(folded, holds.function)[0]


def _gains_items(container: Ints, of_item: Ints, born: Ints) -> Mask:
    """Marks the holds whose `container` gains items in several iterations. Each item has its
    container in `of_item`, and the iteration in which it was made in `born`."""
    births = of_item[group_ids(of_item, born)[1]]
    found: Mask = (np.bincount(births, minlength=len(container)) >= MIN_STEPS)[container]
    return found


def _any_attribute(text: str) -> str:
    return _LAST_ATTRIBUTE.sub(ANY_ATTRIBUTE, text)


def _any_key(text: str) -> str:
    return _STRING_KEY.sub(ANY_ITEM, text)
