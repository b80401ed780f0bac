"""Joining the separate recordings of one run into a single trace."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from memprof.trace.columns import BEFORE, NEVER, NONE, Ints, Strings, Table, join, pick
from memprof.trace.model import Trace
from memprof.trace.schema import Allocations, Gaps, Origin


class Part(NamedTuple):
    """One recording window. A serial number identifies the same storage in different windows."""

    trace: Trace
    opening: Ints  # for each allocation, its serial number if it was alive at the start
    closing: Ints  # the same, at the end


def joined(parts: Sequence[Part]) -> Trace:
    """Joins windows that are in time order. A storage that survives a gap stays one allocation."""
    whole, _, closing = parts[0]
    for part in parts[1:]:
        whole, closing = _extended(whole, closing, part)
    return whole


def _extended(whole: Trace, closing: Ints, part: Part) -> tuple[Trace, Ints]:
    later, strings = part.trace, Strings(whole.strings.texts)
    known = np.flatnonzero(closing >= 0)
    later_row, earlier_row = join(part.opening, closing[known])
    earlier_row = known[earlier_row]
    is_new = np.ones(len(later.allocations), bool)
    is_new[later_row] = False
    row = len(whole.allocations) + np.cumsum(is_new) - 1
    row[later_row] = earlier_row

    renumbering = {
        name: len(getattr(whole, name)) + np.arange(len(getattr(later, name)))
        for name in Trace.table_types()
    } | {"strings": strings.codes(later.strings.texts), "allocations": row}
    moved: dict[str, Any] = {
        n: _renumbered(getattr(later, n), renumbering) for n in Trace.table_types()
    }
    allocations, roles = moved["allocations"], moved["roles"]
    tensor = allocations.tensor + whole.allocations.tensor.max(initial=NONE) + 1
    moved["allocations"] = allocations.replace(
        start=np.where(allocations.start == BEFORE, later.start, allocations.start),
        tensor=np.where(allocations.tensor >= 0, tensor, NONE),
    ).take(is_new)
    moved["roles"] = roles.replace(time=roles.time.clip(later.start))
    moved["gaps"] = Gaps.of(start=[whole.end], end=later.start)

    whole = replace(whole, allocations=_with_ends(whole, earlier_row, allocations.take(later_row)))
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


def _with_ends(whole: Trace, earlier_row: Ints, continued: Allocations) -> Allocations:
    """Returns the allocations of `whole`, with an end for those that were still alive.

    An allocation that continues in the next window takes its end from there, and also its size if
    that was only estimated. Any other ends where `whole` does.
    """
    allocations = whole.allocations
    end, free_op = (
        np.where(allocations.end == NEVER, whole.end, allocations.end),
        allocations.free_op.copy(),
    )
    end[earlier_row], free_op[earlier_row] = continued.end, continued.free_op
    size, origin = allocations.bytes.copy(), allocations.origin.copy()
    is_guess = origin[earlier_row] != Origin.REPORTED
    size[earlier_row[is_guess]], origin[earlier_row[is_guess]] = (
        continued.bytes[is_guess],
        Origin.COUNTED,
    )
    return allocations.replace(end=end, free_op=free_op, bytes=size, origin=origin)


def _renumbered(table: Table, renumbering: dict[str, Ints]) -> Table:
    """Returns the table with each reference to a row or a string changed to its new number."""
    return table.replace(
        **{
            column.name: pick(renumbering[target], getattr(table, column.name))
            for column in fields(table)
            for target in getattr(column.type, "__metadata__", ())
        }
    )
