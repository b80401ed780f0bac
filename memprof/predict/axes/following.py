"""Spreading the batch's mark from some views to all that share its axis."""

from collections import Counter, defaultdict
from heapq import heappop, heappush
from math import prod

import numpy as np

from memprof.inference import AllocationTable
from memprof.predict.axes import rules
from memprof.predict.axes.rules import Mark, Operands
from memprof.predict.axes.views import Link, Views
from memprof.semantics.axes import Kind
from memprof.trace import Category, pick
from memprof.trace.shapes import view_bytes

_CUTS = (Kind.SLICES, Kind.SPLITS)


class Following:
    """Operators are visited in order, and again whenever one of their views gains a mark."""

    def __init__(self, table: AllocationTable, views: Views, *seeds: dict[int, Mark]) -> None:
        self._views, self._table = views, table
        self.marks: dict[int, Mark] = {}
        self.mixes = False  # whether some operator treats the axis as a sequence
        self._touching = defaultdict(list)
        for at, link in enumerate(views.links):
            for view in (*link.operands, *link.results):
                self._touching[view].append(at)
        self._repeats = Counter((link.kind, link.operands[0]) for link in views.links)
        self._is_fixed = self._fixed()
        self._pending: list[int] = []
        self._is_pending = [False] * len(views.links)
        for each in seeds:  # the surest first
            for view, mark in each.items():
                self._mark(view, mark)
            while self._pending:
                at = heappop(self._pending)
                self._visit(views.links[at])
                self._is_pending[at] = False

    def _fixed(self) -> set[int]:
        """A weight has no batch, although a view that spreads it may."""
        table, views = self._table, self._views
        uses, is_state = views.uses, table.labelled(Category.PARAMETER, Category.BUFFER)
        seen = view_bytes(table.strings, uses.shape, uses.dtype)
        whole = np.zeros(len(views.shape), np.int64)
        whole[views.of_use] = seen
        is_spread = seen > pick(whole, views.whole)[uses.allocation]
        return set(views.of_use[is_state[uses.allocation] & ~is_spread].tolist())

    def _mark(self, view: int, mark: Mark | None) -> None:
        if mark is None or view in self.marks or view in self._is_fixed:
            return
        self.marks[view] = mark
        for at in self._touching[view]:
            if not self._is_pending[at]:
                self._is_pending[at] = True
                heappush(self._pending, at)

    def _operands(self, link: Link) -> Operands:
        shape, marks = self._views.shape, self.marks
        return tuple([(shape[view], marks.get(view)) for view in link.operands])

    def _visit(self, link: Link) -> None:
        shape, operands = self._views.shape, self._operands(link)
        self.mixes |= rules.mixes(link.kind, operands)
        for result in link.results:
            if (mark := self.marks.get(result)) is None:
                found = rules.onward(link.kind, operands, shape[result])
                self._mark(result, found or self._as_one_of_all(link, result))
            elif not any(own for _, own in operands):
                for position, found in rules.back(link.kind, operands, shape[result], mark):
                    self._mark(link.operands[position], found)
                if self._is_used_up(link, result):
                    self._mark(link.operands[0], mark)
                operands = self._operands(link)
        for position, found in rules.beside(link.kind, operands):
            self._mark(link.operands[position], found)

    def _as_one_of_all(self, link: Link, result: int) -> Mark | None:
        """A loop over the samples makes as many tensors as there are samples."""
        mark = self.marks.get(link.operands[0])
        if link.kind not in (Kind.SELECTS, Kind.SLICES) or not mark:
            return None
        is_loop = self._repeats[link.kind, link.operands[0]] >= mark.batch > 1
        return Mark((), mark.batch) if is_loop and self._views.shape[result] else None

    def _is_used_up(self, link: Link, part: int) -> bool:
        """What is made for one step and cut into micro-batches grows with them. A data set does
        not."""
        if link.kind not in _CUTS:
            return False
        whole, shape, rows = link.operands[0], self._views.shape, self._table.rows
        row, cuts = self._views.allocation[whole], self._repeats[link.kind, whole]
        first, last = self._table.run_index.steps.at(
            np.array([rows.start[row], rows.last_use[row]])
        )
        is_covered = link.kind is Kind.SPLITS or cuts * prod(shape[part]) >= prod(shape[whole])
        return bool(is_covered and rows.made[row] and first == last)
