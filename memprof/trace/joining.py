"""Joining the separate recordings of one run into a single trace."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from memprof.trace.columns import BEFORE, NEVER, NONE, Ints, Strings, Table, join, pick
from memprof.trace.model import Trace
from memprof.trace.schema import Allocations, Gaps, Origin


class Part(NamedTuple):
    """A recording, and who its allocations are. A serial number stands for one storage."""

    trace: Trace
    opening: Ints  # for each allocation, its number if it was alive at the start
    closing: Ints  # the same, at the end


def joined(parts: Sequence[Part]) -> Trace:
    """The parts are in time order. A storage that lives through a gap stays one allocation."""
    whole, _, closing = parts[0]
    for part in parts[1:]:
        whole, closing = _extended(whole, closing, part)
    return whole


def _extended(whole: Trace, closing: Ints, part: Part) -> tuple[Trace, Ints]:
    later, strings = part.trace, Strings(whole.strings.texts)
    known = np.flatnonzero(closing >= 0)
    twin, survivor = join(part.opening, closing[known])
    survivor = known[survivor]
    is_new = np.ones(len(later.allocations), bool)
    is_new[twin] = False
    row = len(whole.allocations) + np.cumsum(is_new) - 1
    row[twin] = survivor

    moves = {
        name: len(getattr(whole, name)) + np.arange(len(getattr(later, name)))
        for name in Trace.table_types()
    } | {"strings": strings.codes(later.strings.texts), "allocations": row}
    moved: dict[str, Any] = {n: _moved(getattr(later, n), moves) for n in Trace.table_types()}
    allocations, roles = moved["allocations"], moved["roles"]
    tensor = allocations.tensor + whole.allocations.tensor.max(initial=NONE) + 1
    moved["allocations"] = allocations.replace(
        start=np.where(allocations.start == BEFORE, later.start, allocations.start),
        tensor=np.where(allocations.tensor >= 0, tensor, NONE),
    ).take(is_new)
    moved["roles"] = roles.replace(time=roles.time.clip(later.start))
    moved["gaps"] = Gaps.of(start=[whole.end], end=later.start)

    whole = replace(whole, allocations=_ended(whole, survivor, allocations.take(twin)))
    tables = {name: getattr(whole, name).concat(table) for name, table in moved.items()}
    closing = np.full(len(tables["allocations"]), NONE)
    closing[row] = part.closing
    return replace(
        whole,
        evidence=whole.evidence | later.evidence,
        end=later.end,
        strings=strings,
        capacity={**whole.capacity, **later.capacity},
        rank=later.rank if whole.rank is None else whole.rank,
        caveat=whole.caveat or later.caveat,
        notes=tuple(dict.fromkeys(whole.notes + later.notes)),
        **tables,
    ), closing


def _ended(whole: Trace, survivor: Ints, twins: Allocations) -> Allocations:
    """What was alive at the end of `whole` goes then, unless it has a twin to tell the rest."""
    allocations = whole.allocations
    end, free_op = (
        np.where(allocations.end == NEVER, whole.end, allocations.end),
        allocations.free_op.copy(),
    )
    end[survivor], free_op[survivor] = twins.end, twins.free_op
    size, origin = allocations.bytes.copy(), allocations.origin.copy()
    is_guess = origin[survivor] != Origin.REPORTED
    size[survivor[is_guess]], origin[survivor[is_guess]] = twins.bytes[is_guess], Origin.COUNTED
    return allocations.replace(end=end, free_op=free_op, bytes=size, origin=origin)


def _moved(table: Table, moves: dict[str, Ints]) -> Table:
    """With each reference to a row or a text turned into its new number."""
    return table.replace(
        **{
            column.name: pick(moves[target], getattr(table, column.name))
            for column in fields(table)
            for target in getattr(column.type, "__metadata__", ())
        }
    )
