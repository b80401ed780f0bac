"""The holders of a finding's allocations."""

import re
from typing import NamedTuple

import numpy as np

from memprof.analyses.findings.context import FindingContext
from memprof.trace import BEFORE, NONE, HeldThrough, HoldKind, Ints, Mask, pick
from memprof.trace.columns import group_ids, scatter_add, scatter_max
from memprof.trace.names import ANY_ITEM

_GRAPH_BEHIND = "the graph behind "
_LAST_ITEMS = re.compile(r"(\[\*\])+`")
_INDEX = re.compile(r"\[\d+\]")


class Holder(NamedTuple):
    name: str
    expression: str
    variable: str
    function: str | None
    detail: str | None
    grip: HoldKind
    via: int

    @property
    def subject(self) -> str:
        """The name as the subject of a sentence: without "the graph behind", and with its code in
        backticks."""
        name = self.name.removeprefix(_GRAPH_BEHIND)
        code = (
            self.expression
            if name.startswith(("the ", "a "))
            else name.partition(" ")[0].rstrip(",")
        )
        return name.replace(code, f"`{code}`", 1) if code and " " not in code else name

    @property
    def container(self) -> str:
        """The container to change, such as `history` in train, or `self.outputs` of Net."""
        if self.is_attribute:
            attribute, _, owner = str(self.detail).partition(" of ")
            return f"`{attribute}` of {owner}"
        return _LAST_ITEMS.sub("`", self.subject, 1)

    @property
    def place(self) -> str:
        return f" in {self.function}" if self.function else ""

    @property
    def is_attribute(self) -> bool:
        """Whether the holder is an attribute of an instance of the user's own class."""
        return (self.detail or "").startswith("self.") and self.grip is not HoldKind.CYCLE

    @property
    def is_cache(self) -> bool:
        return (self.detail or "").endswith(".cache_clear()")


def without_item_suffix(expression: str) -> str:
    return _LAST_ITEMS.sub("", expression + "`").removesuffix("`")


def main_holder(context: FindingContext, rows: Ints, hold: Ints | None = None) -> Holder | None:
    """Returns the holder of the most bytes among `rows`, preferring one with a name. `hold`
    replaces the rows' own `hold` column."""
    holds, text = context.trace.holds, context.strings.text
    hold = (context.rows.hold if hold is None else hold)[rows]
    size, hold = context.rows.bytes[rows][hold >= 0], hold[hold >= 0]
    if not len(hold):
        return None
    group, first = group_ids(holds.name[hold])
    is_named = holds.expression[hold[first]] >= 0
    best = hold[first[np.lexsort((scatter_add(group, size, len(first)), is_named))[-1]]]
    names = set(context.strings.decode(holds.name[hold[first]]))
    name, expression = text(holds.name[best]) or "", text(holds.expression[best]) or ""
    if (
        sum(_folded(each) == _folded(name) for each in names) > 1
    ):  # the same holder in several layers
        name, expression = _folded(name), _folded(expression)
    variable, function = text(holds.variable[best]) or "", text(holds.function[best])
    return Holder(
        name,
        expression,
        variable,
        function,
        text(holds.detail[best]),
        HoldKind(holds.grip[best]),
        int(holds.via[best]),
    )


def holder_name(context: FindingContext, rows: Ints) -> str | None:
    holder = main_holder(context, rows)
    return holder.name if holder else None


def holder_keys(context: FindingContext, hold: Ints) -> Ints:
    """Returns a key that is equal for a container, the graphs behind its items, and the same
    container in every layer."""
    holds, strings = context.trace.holds, context.strings
    codes: dict[str, int] = {}
    folded = strings.map(holds.expression, lambda text: codes.setdefault(_folded(text), len(codes)))
    detail = np.where(holds.grip == HoldKind.CYCLE, NONE, holds.detail)
    return pick(group_ids(folded, holds.function, detail)[0], hold)


def holds_with_fallback(context: FindingContext, is_informative: Mask) -> Ints:
    """Returns each row's own hold where `is_informative`, and otherwise that of the latest
    informative row from the same site. In a long loop, only some iterations are searched."""
    rows, site = context.rows, context.site
    informative = np.flatnonzero(is_informative & (rows.hold >= 0) & (rows.frame >= 0))
    sibling = pick(rows.hold, scatter_max(site[informative], informative, len(site))[site])
    return np.where((is_informative & (rows.hold >= 0)) | (sibling == NONE), rows.hold, sibling)


def is_held_as(context: FindingContext, hold: Ints, *grips: HoldKind) -> Mask:
    return np.isin(pick(context.trace.holds.grip, hold), grips)


def is_held_via(context: FindingContext, hold: Ints, via: HeldThrough) -> Mask:
    found: Mask = pick(context.trace.holds.via, hold) == via
    return found


def last_seen_alive(context: FindingContext) -> Ints:
    """Returns the time at which each allocation was last used, or last had a holder other than a
    reference cycle."""
    holds, rows = context.trace.holds.take(context.trace.holds.grip != HoldKind.CYCLE), context.rows
    seen = scatter_max(holds.allocation, holds.time, len(rows), BEFORE)
    return np.maximum(seen, context.last_needed_at)


def is_held_by_user(context: FindingContext, hold: Ints) -> Mask:
    return pick(context.trace.holds.is_user_reference(), hold, False)


def _folded(name: str) -> str:
    return _INDEX.sub(ANY_ITEM, name)
