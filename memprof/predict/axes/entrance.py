"""Which axis of the model's inputs is the batch."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from memprof.errors import EvidenceError
from memprof.graph.unused import leading_to_backward
from memprof.inference import AllocationTable
from memprof.predict.axes.following import Following
from memprof.predict.axes.rules import Mark
from memprof.predict.axes.shapes import Shape
from memprof.predict.axes.views import Views
from memprof.semantics.axes import Kind
from memprof.trace import NONE, Category, Ints, pick
from memprof.trace.columns import group_ids, mask_of

_MOST_GUESSES = 6
_NO_INPUT = (
    "batch_scale needs the batch, and no input of a model was found in this trace. Record a "
    "forward pass whose batch is made outside the model, with memprof.record()."
)
_NO_AXIS = (
    "batch_scale needs the batch, and the model treats the axes of its input {} as a sequence. "
    "For another length, run `memprof simulate`."
)


class Found(NamedTuple):
    shape: Shape  # of the input
    axis: int
    samples: int  # as the script counts them
    marks: dict[int, Mark]  # by view
    guessed: frozenset[int]  # views that only their size ties to the batch
    others: list[int]  # inputs of passes that do not train, and have another batch size


class Entrance:
    """The first input's first axis is tried first. Another input or the second axis is taken if
    that one proves to be a sequence, or a table's that reaches little of the model."""

    def __init__(self, table: AllocationTable, views: Views) -> None:
        self._table, self._views = table, views
        self._of_weights = table.run_index.flow.dependents(table.labelled(Category.PARAMETER))
        calls, self._trained = table.trace.calls, leading_to_backward(table.run_index)
        self._call = pick(calls.outermost(), table.trace.ops.call)
        self._uses = self._entering()
        op, trained_calls = (
            views.uses.op[self._uses],
            mask_of(self._call[self._trained], len(calls)),
        )
        self._trains = self._trained[op] | pick(trained_calls, self._call[op], False)

    def find(self) -> Found:
        best, guesses = None, list(self._guesses())[:_MOST_GUESSES]
        if not guesses:
            raise EvidenceError(_NO_INPUT)
        for use, axis in guesses:
            seeds, others = self._seeds(use, axis)
            entering = self._views.of_use[self._uses].tolist()
            sure = {view: seeds[view] for view in entering if view in seeds}
            following = Following(self._table, self._views, sure, seeds)
            if following.mixes:
                continue
            reach = self._reach(following.marks)
            if best is None or reach > 2 * best[0]:
                samples = self._views.before_spreading(int(self._views.of_use[use]), axis)
                best = (
                    reach,
                    Found(self._shape(use), axis, samples, following.marks, frozenset(), others),
                )
            if reach > 0.5:
                break
        if best is None:
            raise EvidenceError(_NO_AXIS.format(list(self._shape(guesses[0][0]))))
        found = best[1]
        apart = Following(self._table, self._views, self._apart(found)).marks
        return found._replace(
            marks=apart | found.marks, guessed=frozenset(apart.keys() - found.marks)
        )

    def _apart(self, found: Found) -> dict[int, Mark]:
        """Seeds for a branch that is made from the batch's size alone, such as noise or spread
        queries, and never meets the batch. One that meets it has shown its axes there."""
        table, views, size = self._table, self._views, found.shape[found.axis]
        count, in_forward = len(table.trace.ops), table.run_index.phases.forward_or_other()
        meeting = [
            link.op for link in views.links if not found.marks.keys().isdisjoint(link.operands)
        ]
        meets = table.run_index.flow.upstream(
            mask_of(np.array(meeting, np.int64), count), in_forward
        )
        is_apart = self._trained & ~meets
        made = [
            view
            for link in views.links
            if is_apart[link.op] and link.kind in (Kind.EXPANDS, Kind.REPEATS)
            for view in link.results
            if views.shape[view][:1] != views.shape[link.operands[0]][:1]
        ]
        is_from_nothing = is_apart & ~mask_of(table.trace.uses.op, count)
        made += views.whole[pick(is_from_nothing, table.trace.allocations.op, False)].tolist()
        return {
            view: Mark((0,), size)
            for view in made
            if view >= 0 and views.shape[view][:1] == (size,)
        }

    def _entering(self) -> Ints:
        """The first use of each piece of data in an outermost module, or beside a weight."""
        table, uses = self._table, self._views.uses
        rows, ops, calls = table.rows, table.trace.ops, table.trace.calls
        is_data = table.labelled(Category.INPUT) | (
            table.labelled(Category.ACTIVATION) & ~pick(self._of_weights, rows.maker, True)
        )
        if not table.labelled(Category.INPUT).any():
            is_data |= table.labelled(Category.BUFFER) & (rows.name == NONE)  # one fixed batch
        call = self._call[uses.op]
        meets_weight = mask_of(
            uses.op[table.labelled(Category.PARAMETER)[uses.allocation]], len(ops)
        )
        is_given = rows.start[uses.allocation] < pick(calls.start, call)
        enters = is_data[uses.allocation] & np.where(call >= 0, is_given, meets_weight[uses.op])
        found = np.flatnonzero(enters)
        return np.sort(found[group_ids(call[found], uses.allocation[found])[1]])

    def _shape(self, use: int) -> Shape:
        return self._views.shape[int(self._views.of_use[use])]

    def _guesses(self) -> Iterator[tuple[int, int]]:
        tried = set()
        for axis in (0, 1):
            for use in self._uses[self._trains].tolist():
                size = self._shape(use)[axis : axis + 1]
                if size and size[0] and (axis, size) not in tried:
                    tried.add((axis, size))
                    yield use, axis

    def _seeds(self, chosen: int, axis: int) -> tuple[dict[int, Mark], list[int]]:
        """Each pass that trains has its own batch size, as the last of an epoch does."""
        views, ops = self._views, self._table.trace.ops
        op, own = views.uses.op[self._uses], views.uses.op[chosen]
        is_same = (ops.frame[op] == ops.frame[own]) & (ops.name[op] == ops.name[own])
        is_same &= views.uses.position[self._uses] == views.uses.position[chosen]
        sizes = {self._shape(use)[axis : axis + 1] for use in self._uses[is_same & self._trains]}
        entering = views.of_use[self._uses]
        inputs = views.whole[self._table.labelled(Category.INPUT)[: len(views.whole)]]
        seeds = {
            view: Mark((axis,), views.shape[view][axis])
            for view in np.append(entering, inputs[inputs >= 0]).tolist()
            if views.shape[view][axis : axis + 1] in sizes - {(), (0,)}
        }
        return seeds, [view for view in entering[~self._trains].tolist() if view not in seeds]

    def _reach(self, marks: dict[int, Mark]) -> float:
        """The share of what the trained passes compute that has the axis."""
        views, rows = self._views, self._table.rows.take(np.arange(len(self._views.whole)))
        computed = pick(self._of_weights & self._trained, rows.maker, False)
        with_axis = np.array([view for view, mark in marks.items() if mark.axes], np.int64)
        has_it = pick(mask_of(with_axis, len(views.shape)), views.whole, False)
        return float((computed & has_it).sum() / max((computed & (views.whole >= 0)).sum(), 1))
