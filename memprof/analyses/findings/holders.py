"""The holders of a finding's allocations."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from memprof.analyses.findings.context import FindingContext
from memprof.trace import BEFORE, NONE, HeldThrough, HoldKind, Ints, Mask, pick
from memprof.trace.columns import group_ids, scatter_add, scatter_max
from memprof.trace.names import ANY_ITEM
from memprof.trace.referrers import Referrer, ReferrerKind, Referrers, parse_referrers

ANY_ATTRIBUTE = ".*"  # ends the expression of an object that gains attributes
_GRAPH_BEHIND = "the graph behind "
_LAST_ITEMS = re.compile(r"(\[\*\])+`")
_INDEX = re.compile(r"(?<!\bOut)\[\d+\]")  # but not a notebook's `Out[4]`


class HolderPath(NamedTuple):
    name: str
    expression: str
    variable: str
    function: str | None
    detail: str | None
    grip: HoldKind
    via: int
    is_users: bool
    target: str  # see `Holds`. Empty if it was not recorded
    container_type: str | None
    model: str
    referrers: Referrers  # only the holder's own variable, if they were not recorded

    @property
    def name_without_graph(self) -> str:
        """The name of the tensor itself, if the holder is the graph behind one."""
        return self.name.removeprefix(_GRAPH_BEHIND)

    @property
    def subject(self) -> str:
        """The name as the subject of a sentence: without "the graph behind", and with its code in
        backticks."""
        name = self.name_without_graph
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
        if self.expression.endswith(ANY_ATTRIBUTE):
            return f"the attributes of `{self.expression.removesuffix(ANY_ATTRIBUTE)}`{self.place}"
        return _LAST_ITEMS.sub("`", self.subject, 1)

    @property
    def place(self) -> str:
        return f" in {self.function}" if self.function else ""

    @property
    def is_attribute(self) -> bool:
        """Whether the holder is an attribute of an instance of the user's own class."""
        return (self.detail or "").startswith("self.") and self.grip is not HoldKind.CYCLE

    @property
    def is_in_traceback(self) -> bool:
        return "in the traceback of" in self.name

    @property
    def is_cache(self) -> bool:
        return (self.detail or "").endswith(".cache_clear()")


def without_item_suffix(expression: str) -> str:
    return _LAST_ITEMS.sub("", expression + "`").removesuffix("`")


def main_holder(context: FindingContext, rows: Ints, hold: Ints | None = None) -> HolderPath | None:
    """Returns the holder of the most bytes among `rows`, preferring one with a name. `hold`
    replaces the rows' own `hold` column."""
    holds = context.trace.holds
    hold = (context.rows.hold if hold is None else hold)[rows]
    size, hold = context.rows.bytes[rows][hold >= 0], hold[hold >= 0]
    if not len(hold):
        return None
    group, first = group_ids(holds.name[hold])
    is_named = holds.expression[hold[first]] >= 0
    best = hold[first[np.lexsort((scatter_add(group, size, len(first)), is_named))[-1]]]
    names = set(context.strings.decode(holds.name[hold[first]]))
    holder = holder_at(context, int(best))
    if sum(folded(each) == folded(holder.name) for each in names) == 1:
        return holder
    # The same holder is in several layers, so no single statement empties it.
    name, expression = folded(holder.name), folded(holder.expression)
    target = holder.target if folded(holder.target) == holder.target else ""
    return holder._replace(name=name, expression=expression, target=target)


def holder_at(context: FindingContext, hold: int) -> HolderPath:
    """Returns a row of the trace's `holds`."""
    holds, text = context.trace.holds, context.strings.text
    variable, function = text(holds.variable[hold]) or "", text(holds.function[hold])
    is_users, referrers = bool(holds.is_users[hold] > 0), text(holds.referrers[hold])
    only_own = Referrers(
        (Referrer(variable, function, ReferrerKind.VARIABLE),) * is_users, (), False
    )
    return HolderPath(
        text(holds.name[hold]) or "",
        text(holds.expression[hold]) or "",
        variable,
        function,
        text(holds.detail[hold]),
        HoldKind(holds.grip[hold]),
        int(holds.via[hold]),
        is_users,
        text(holds.target[hold]) or "",
        text(holds.container[hold]),
        text(holds.model[hold]) or "",
        (parse_referrers(referrers) if referrers else None) or only_own,
    )


def holder_name(context: FindingContext, rows: Ints) -> str | None:
    holder = main_holder(context, rows)
    return holder.name if holder else None


def holder_keys(context: FindingContext, hold: Ints) -> Ints:
    """Returns a key that is equal for a container, the graphs behind its items, and the same
    container in every layer."""
    holds, strings = context.trace.holds, context.strings
    codes: dict[str, int] = {}
    key = strings.map(holds.expression, lambda text: codes.setdefault(folded(text), len(codes)))
    detail = np.where(holds.grip == HoldKind.CYCLE, NONE, holds.detail)
    return pick(group_ids(key, holds.function, detail)[0], hold)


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


def is_reached_from(context: FindingContext, hold: Ints, *kinds: ReferrerKind) -> Mask:
    """Marks the holds whose search also reached the allocation from a variable of these kinds."""

    def has_kind(text: str) -> bool:
        found = parse_referrers(text)
        return found is not None and any(each.kind in kinds for each in found.variables)

    return context.strings.where(pick(context.trace.holds.referrers, hold), has_kind)


def is_reached_only_from(context: FindingContext, hold: Ints, names: Collection[Referrer]) -> Mask:
    """Marks the holds whose search reached the allocation from no variable other than these."""

    def is_covered(text: str) -> bool:
        found = parse_referrers(text)
        return found is not None and bool(found.variables) and {*found.variables} <= {*names}

    return context.strings.where(pick(context.trace.holds.referrers, hold), is_covered)


def last_seen_alive(context: FindingContext) -> Ints:
    """Returns the time at which each allocation was last used, or last had a holder other than a
    reference cycle."""
    holds, rows = context.trace.holds.take(context.trace.holds.grip != HoldKind.CYCLE), context.rows
    seen = scatter_max(holds.allocation, holds.time, len(rows), BEFORE)
    return np.maximum(seen, context.last_needed_at)


def is_held_by_user(context: FindingContext, hold: Ints) -> Mask:
    return pick(context.trace.holds.is_user_reference(), hold, False)


def folded(name: str) -> str:
    return _INDEX.sub(ANY_ITEM, name)
