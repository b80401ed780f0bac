"""`Step`: operators in order, their tensors, and the holds that keep each tensor alive."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from memprof.analyses.timeline import totals
from memprof.inference import Rows
from memprof.predict.step.facts import RecordingFacts
from memprof.trace import (
    BEFORE,
    NEVER,
    NONE,
    Affects,
    Category,
    Ints,
    Mask,
    Note,
    Origin,
    Spans,
    Table,
    pick,
)
from memprof.trace.clock import TimeMap, retimed
from memprof.trace.columns import scatter_max
from memprof.units import format_size, is_significant


class HeldBy(IntEnum):
    USE = 0  # a later operator reads the tensor
    AUTOGRAD = 1
    PROGRAM = 2  # a variable, a container or a library's cache
    GRAD = 3  # a weight's `.grad`


class Stream(IntEnum):
    """The caching allocator keeps the blocks of each stream apart."""

    DEFAULT = 0
    ALL_GATHER = 1
    REDUCE_SCATTER = 2  # tensors that start together on it are views of one collective's output


@dataclass(frozen=True, eq=False)
class Holds(Table):
    tensor: Ints
    by: Ints
    end: Ints
    forward: Ints  # the operator that saved it for autograd
    node: Ints  # the backward node that released it, or NONE if that never ran


@dataclass(frozen=True, eq=False)
class Step:
    """An immutable run. Every method that changes it returns a new `Step`.

    A tensor lives until its last hold ends, and a tensor without holds is never allocated. So rows
    are never removed, and each keeps its id.
    """

    facts: RecordingFacts
    ops: Spans  # of the recorded operators
    phases: Spans
    tensors: Rows  # `bytes` are as requested of the allocator. `end` is stale: use `ends`
    copy_of: Ints  # the recorded row that each tensor is or copies, or NONE
    stream: Ints
    owner: Ints  # for gradients and state that a change adds, their weight; else NONE
    holds: Holds
    clock: TimeMap = np.asarray  # maps recorded times to this step's
    recomputed_ns: int = 0  # in one step
    expands_segments: bool = False  # whether the change turns `expandable_segments` on
    notes: tuple[Note, ...] = ()
    caveats: tuple[tuple[Ints, str], ...] = ()  # recorded rows, and a note with `{size}`

    @cached_property
    def ends(self) -> Ints:
        return scatter_max(self.holds.tensor, self.holds.end, len(self.tensors), BEFORE)

    @cached_property
    def exists(self) -> Mask:
        return self.ends > BEFORE

    def rows(self) -> Rows:
        """Returns every tensor with its lifetime. A tensor that is never allocated has 0 bytes."""
        rows, holds = self.tensors, self.holds
        end = np.maximum(self.ends, rows.start)
        is_saved = scatter_max(holds.tensor, holds.by == HeldBy.AUTOGRAD, len(rows), 0) > 0
        is_saved &= self.labelled(Category.ACTIVATION, Category.INPUT)
        is_as_recorded = (rows.id == self.copy_of) & (end == rows.end)
        return rows.replace(
            bytes=rows.bytes * self.exists,
            end=end,
            saved=np.where(is_as_recorded & (rows.saved > 0), True, is_saved),
            last_use=np.minimum(rows.last_use, end),
        )

    def peak_bytes(self, chosen: Mask) -> int:
        """Returns the peak of the requested bytes of the chosen tensors."""
        at, rows = np.flatnonzero(chosen & self.exists), self.tensors
        own = Rows.of(bytes=rows.bytes[at], start=rows.start[at], end=self.ends[at])
        return int(totals(own, self.facts.table.start)[1].max())

    def labelled(self, *categories: Category) -> Mask:
        return np.isin(self.tensors.category, self.facts.table.strings.codes(categories))

    def from_recorded(self, column: Mask) -> Mask:
        """Extends a mask over the recorded rows to this step's tensors, including copies."""
        return pick(column, self.copy_of, False)

    def with_note(self, text: str, affects: Affects = Affects.PEAK) -> Self:
        return replace(self, notes=(*self.notes, Note(text, affects)))

    def with_caveat(self, recorded: Mask, note: str) -> Self:
        """Adds a note on the masked recorded rows. It is shown only if their size matters, with
        that size in place of `{size}`."""
        found = np.flatnonzero(recorded)
        return replace(self, caveats=(*self.caveats, (found, note))) if len(found) else self

    def with_holds(self, tensor: ArrayLike, by: ArrayLike, end: ArrayLike) -> Self:
        return replace(self, holds=self.holds.concat(Holds.of(tensor=tensor, by=by, end=end)))

    def without_holds(self, holds: Mask) -> Self:
        return replace(self, holds=self.holds.take(~holds))

    def without_tensors(self, tensors: Mask) -> Self:
        return self.without_holds(tensors[self.holds.tensor])

    def with_tensors(
        self,
        rows: Rows,
        reason: str,
        copy_of: ArrayLike = NONE,
        stream: ArrayLike = Stream.DEFAULT,
        owner: ArrayLike = NONE,
    ) -> tuple[Self, Ints]:
        """Returns the step with more tensors, and their ids. The new tensors have no holds yet."""
        ids = len(self.tensors) + np.arange(len(rows))
        code = self.facts.table.strings.code(f"predicted: {reason}")
        origin = np.where(rows.origin == NONE, Origin.INFERRED, rows.origin)
        rows = rows.replace(id=ids, address=NONE, tensor=NONE, reason=code, origin=origin)
        copy_of, stream, owner = (
            np.broadcast_to(each, len(rows)) for each in (copy_of, stream, owner)
        )
        more = replace(
            self,
            tensors=self.tensors.concat(rows),
            copy_of=np.append(self.copy_of, copy_of),
            stream=np.append(self.stream, stream),
            owner=np.append(self.owner, owner),
        )
        return more, ids

    def with_time_inserted(self, at: Ints, length: ArrayLike) -> tuple[Self, Ints]:
        """Returns the step with `length` of empty time after each time in `at`, and the start of
        each inserted interval."""
        order = np.argsort(at, kind="stable")
        moments, lengths = at[order], np.broadcast_to(length, len(at))[order]
        delay = np.append(0, np.cumsum(lengths, dtype=np.int64))

        def warp(time: Ints) -> Ints:
            shifted = time + delay[np.searchsorted(moments, time)]
            return np.where((time == BEFORE) | (time == NEVER), time, shifted)

        starts, clock = np.empty(len(at), np.int64), self.clock
        starts[order] = moments + delay[:-1] + 1
        phases = self.phases  # a phase that ends at one of these times is extended
        later = replace(
            self,
            ops=retimed(self.ops, warp),
            phases=phases.replace(start=warp(phases.start), end=warp(phases.end + 1) - 1),
            tensors=retimed(self.tensors, warp),
            holds=retimed(self.holds, warp),
            clock=lambda time: warp(clock(time)),
        )
        return later, starts


def caveats(steps: Iterable[Step], device: int) -> list[str]:
    """Returns the caveats whose tensors are large enough to change a peak, each with the largest
    size that it has in any of the steps."""
    sizes: dict[str, int] = {}
    for step in steps:
        own = step.tensors.device == device
        for tensors, note in step.caveats:
            size = step.peak_bytes(own & np.isin(step.copy_of, tensors))
            if is_significant(size, step.peak_bytes(own)):
                sizes[note] = max(size, sizes.get(note, 0))
    return [note.replace("{size}", format_size(size)) for note, size in sizes.items()]
