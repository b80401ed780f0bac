"""`Step`: operators in order, their tensors, and what holds each. A change makes another."""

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
from memprof.trace import BEFORE, NEVER, NONE, Category, Ints, Mask, Origin, Spans, Table, pick
from memprof.trace.clock import Warp, retimed
from memprof.trace.columns import scatter_max
from memprof.units import format_size, matters


class HeldBy(IntEnum):
    USE = 0  # operators have yet to read it
    AUTOGRAD = 1
    PROGRAM = 2  # a variable, a container or a library's cache
    GRAD = 3  # a weight's `.grad`


@dataclass(frozen=True, eq=False)
class Holds(Table):
    tensor: Ints
    by: Ints
    end: Ints
    forward: Ints  # the operator that saved it for autograd
    node: Ints  # which then released it, or NONE if backward never came


@dataclass(frozen=True, eq=False)
class Step:
    """A tensor lives until its last hold ends, and without any it is never made. So no row is
    ever taken out, and each keeps its number."""

    facts: RecordingFacts
    ops: Spans  # of the recorded operators
    phases: Spans
    tensors: Rows  # `bytes` are as requested of the allocator, and `end` is not kept up
    copy_of: Ints  # the recorded row that each is or repeats, or NONE
    stream: Ints
    owner: Ints  # the weight of a gradient or of state that a change adds, or NONE
    holds: Holds
    clock: Warp = np.asarray  # from recorded times to this step's
    recomputed_ns: int = 0  # in one step
    notes: tuple[str, ...] = ()
    caveats: tuple[tuple[Ints, str], ...] = ()  # tensors, and a note with a place for their bytes

    @cached_property
    def ends(self) -> Ints:
        return scatter_max(self.holds.tensor, self.holds.end, len(self.tensors), BEFORE)

    @cached_property
    def exists(self) -> Mask:
        return self.ends > BEFORE

    def rows(self) -> Rows:
        """Every tensor, with its lifetime. One that is never made has no bytes."""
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
        """The most of these tensors' requested bytes that is alive at once."""
        at, rows = np.flatnonzero(chosen & self.exists), self.tensors
        own = Rows.of(bytes=rows.bytes[at], start=rows.start[at], end=self.ends[at])
        return int(totals(own, self.facts.table.start)[1].max())

    def labelled(self, *categories: Category) -> Mask:
        return np.isin(self.tensors.category, self.facts.table.strings.codes(categories))

    def from_recorded(self, column: Mask) -> Mask:
        """A mask over the recorded rows, for those and for their repeats."""
        return pick(column, self.copy_of, False)

    def with_note(self, note: str) -> Self:
        return replace(self, notes=(*self.notes, note))

    def with_caveat(self, recorded: Mask, note: str) -> Self:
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
        stream: ArrayLike = 0,
        owner: ArrayLike = NONE,
    ) -> tuple[Self, Ints]:
        """With more tensors, which nothing holds yet. Gives their numbers too."""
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
        """With empty time put in after each of these moments. Gives where each stretch starts."""
        order = np.argsort(at, kind="stable")
        moments, lengths = at[order], np.broadcast_to(length, len(at))[order]
        delay = np.append(0, np.cumsum(lengths, dtype=np.int64))

        def warp(time: Ints) -> Ints:
            shifted = time + delay[np.searchsorted(moments, time)]
            return np.where((time == BEFORE) | (time == NEVER), time, shifted)

        starts, clock = np.empty(len(at), np.int64), self.clock
        starts[order] = moments + delay[:-1] + 1
        phases = self.phases  # one that ends at such a moment takes in what is put there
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
    """A note for each doubt whose tensors could move a peak, with the most that they come to."""
    sizes: dict[str, int] = {}
    for step in steps:
        own = step.tensors.device == device
        for tensors, note in step.caveats:
            size = step.peak_bytes(own & np.isin(step.copy_of, tensors))
            if matters(size, step.peak_bytes(own)):
                sizes[note] = max(size, sizes.get(note, 0))
    return [note.replace("{size}", format_size(size)) for note, size in sizes.items()]
