"""Allocations that no forward operator was given: gradients, and what operators make inside.

Nearly each is a copy, a cast or the gradient of one of its forward operator's own tensors, so it
is told by its size among those few.
"""

from collections import defaultdict
from math import prod
from typing import NamedTuple

import numpy as np

from memprof.graph.matching import ops_named
from memprof.graph.phases import BACKWARD
from memprof.inference import AllocationTable
from memprof.predict.axes import shapes
from memprof.predict.axes.rules import Mark
from memprof.predict.axes.shapes import Shape
from memprof.predict.axes.views import Views
from memprof.semantics.axes import Kind
from memprof.semantics.operators import BATCHED_PRODUCT, CONVOLUTIONS, PASSES_ON
from memprof.trace import Category, Ints, Mask, RecordScope, pick
from memprof.trace.columns import join, mask_of
from memprof.trace.shapes import BLOCK_UNIT, LARGEST_NUMBER, element_counts, item_size, parse_shape

_WIDTHS = (1, 2, 4, 8)  # bytes of an element
_HALF = 2
_CHANNEL_BLOCKS = (4, 8, 16, 32)


class _Twin(NamedTuple):
    shape: Shape
    mark: Mark | None
    width: int


class Hidden:
    def __init__(
        self, table: AllocationTable, views: Views, marks: dict[int, Mark], requested: Ints
    ) -> None:
        self._table, self._views, self._marks = table, views, marks
        self._width = table.strings.map(views.dtype, item_size, 0).tolist()
        self.marks: dict[int, Mark] = {}  # by allocation
        self.guessed: list[int] = []  # those that are like none of their operator's tensors

        rows, run = table.rows.take(np.arange(len(views.whole))), table.run_index
        forward = pick(run.autograd.forward, rows.maker)
        layer = np.where(pick(views.follows, rows.maker, True), rows.maker, forward)
        is_hidden = (views.whole < 0) & (layer >= 0) & (rows.bytes > LARGEST_NUMBER)
        is_hidden &= ~self._weight_gradients()[: len(rows)] & ~_is_one_matrix(table)[: len(rows)]
        by_layer = defaultdict(list)
        for row in np.flatnonzero(is_hidden)[np.argsort(rows.start[is_hidden])].tolist():
            by_layer[int(layer[row])].append(row)
        self._size, self._is_inner = requested.tolist(), (layer == rows.maker).tolist()
        self._slack = np.where(run.lifetimes.on_cpu, 1, BLOCK_UNIT).tolist()
        self._own_width = table.strings.map(rows.dtype, item_size, 0).tolist()
        self._shape = table.strings.decode(rows.shape)
        self._is_scratch = run.lifetimes.is_scratch.tolist()
        convolves = pick(ops_named(table.trace, CONVOLUTIONS), layer, False)
        self._is_cpu_convolution = (
            convolves & run.lifetimes.on_cpu & run.lifetimes.is_scratch
        ).tolist()
        for op, own in by_layer.items():
            self._judge(op, own)

    def _twins(self, op: int) -> tuple[list[_Twin], int]:
        """The operator's tensors, and how many of them are operands."""
        views = self._views
        link = views.link_of.get(op) or views.link_of.get(int(self._table.trace.ops.parent[op]))
        own = [*link.operands, *link.results] if link else []
        twins = [_Twin(views.shape[v], self._marks.get(v), self._width[v]) for v in own]
        return twins, len(link.operands) if link else 0

    def _judge(self, op: int, rows: list[int]) -> None:
        twins, given = self._twins(op)
        main = next((each for each in twins if each.mark), None)
        if main is None or main.mark is None:
            return
        link = self._views.link_of.get(op)
        recurs = link is not None and link.kind is Kind.RECURS
        casts = self._weight_casts(twins, given, rows)
        for row in rows:
            shape, size = parse_shape(self._shape[row] or "[]"), self._size[row]
            width = self._own_width[row] if prod(shape) * self._own_width[row] == size else 0
            cast = next((n for n in casts if self._fits(row, n * _HALF)), None)
            if cast and self._is_inner[row] and width in (0, _HALF):
                casts.remove(cast)
                continue
            # A recurrent layer makes tensors for each turn, and keeps no copies of its weights.
            is_data = recurs and not self._is_scratch[row]
            alike = [
                each
                for each in twins
                if each.mark or not is_data
                if any(
                    self._fits(row, prod(each.shape) * w) for w in ([width] if width else _WIDTHS)
                )
            ]
            if alike:
                twin = max(
                    alike, key=lambda t: (self._fits(row, prod(t.shape) * t.width), bool(t.mark))
                )
                mark = twin.mark and _like(twin.shape, twin.mark, shape)
            else:
                data = (main.mark.batch, 1) if recurs else main.shape
                own = Mark((0,), main.mark.batch) if recurs else main.mark
                mark = _unlike_any(data, own, shape if width else (), size)
                if self._is_cpu_convolution[row] and not _is_laid_out_anew(twins, size):
                    mark = None
                self.guessed += [] if width else [row]
            if mark:
                self.marks[row] = mark
            if width and not alike:
                twins.append(_Twin(shape, mark, width))

    def _weight_casts(self, twins: list[_Twin], given: int, rows: list[int]) -> list[int]:
        """The elements of each. Autocast copies a weight unless it has done so before, and then
        the input, which may happen to be as large."""
        if not any(each.width == _HALF for each in twins[given:]):
            return []
        wide = [(prod(each.shape), each.mark) for each in twins[:given] if each.width > _HALF]
        inputs = [elements for elements, mark in wide if mark]
        inner = [row for row in rows if self._is_inner[row]]
        return [
            elements
            for elements, mark in wide
            if not mark
            and sum(self._fits(row, elements * _HALF) for row in inner) > inputs.count(elements)
        ]

    def _fits(self, row: int, size: int) -> bool:
        return bool(0 <= self._size[row] - size < self._slack[row])

    def _weight_gradients(self) -> Mask:
        """Gradients of weights and of what is computed from weights alone. They are told by where
        they go, as an activation may happen to be as large."""
        table, views = self._table, self._views
        rows, run, uses, ops = table.rows, table.run_index, table.trace.uses, table.trace.ops
        is_marked = mask_of(np.array(list(self._marks), np.int64), len(views.shape))
        has_batch = mask_of(views.uses.op[is_marked[views.of_use]], len(ops))
        has_batch |= mask_of(
            rows.maker[: len(views.whole)][pick(is_marked, views.whole, False)], len(ops)
        )
        has_batch |= np.isin(
            np.arange(len(ops)),
            [link.op for link in views.links if any(view in self._marks for view in link.results)],
        )
        in_backward = pick(run.phases.of_op, rows.maker) == BACKWARD
        # Only a weight's AccumulateGrad counts: an input can be a leaf too.
        elements = element_counts(table.strings, uses.shape)
        sizes = np.unique(elements[table.labelled(Category.PARAMETER)[uses.allocation]])
        arriving = run.autograd.accumulates[uses.op] & np.isin(elements, sizes)
        # With a batch of one, no sum stands between the batch's gradient and a table added to it.
        if all(mark.batch > 1 for mark in self._marks.values()):
            is_node = ops.record_scope == RecordScope.BACKWARD_FUNCTION
            arriving |= (is_node & ~pick(has_batch, run.autograd.forward, True))[uses.op]
        found: Mask = mask_of(uses.allocation[arriving], len(rows)) & in_backward
        found |= table.labelled(Category.GRADIENT)
        passes = ops_named(table.trace, PASSES_ON) & (run.phases.of_op == BACKWARD)
        while True:
            written = uses.op[(uses.writes > 0) & found[uses.allocation]]
            carriers = mask_of(np.append(rows.maker[found], written), len(passes)) & passes
            more = mask_of(uses.allocation[carriers[uses.op]], len(rows)) & in_backward & ~found
            if not more.any():
                return found
            found |= more


def _is_one_matrix(table: AllocationTable) -> Mask:
    """On the CPU, a batched product copies the matrices that it cannot use one at a time."""
    rows, uses, lifetimes = table.rows, table.trace.uses, table.run_index.lifetimes
    multiplies = pick(ops_named(table.trace, BATCHED_PRODUCT), table.trace.allocations.op, False)
    own = np.flatnonzero(multiplies & lifetimes.on_cpu & lifetimes.is_scratch)
    at, use = join(rows.maker[own], uses.op)
    matrix = table.strings.map(uses.shape[use], lambda text: prod(parse_shape(text)[1:]), 0)
    size = matrix * table.strings.map(uses.dtype[use], item_size, 0)
    return mask_of(own[at[rows.bytes[own[at]] == size]], len(rows))


def _like(twin: Shape, mark: Mark, shape: Shape) -> Mark:
    if not shape or not mark.axes:
        return mark
    if sorted(twin) == sorted(shape):
        places = [shapes.permuted(twin, axis, shape) for axis in mark.axes]
    else:
        places = [shapes.reshaped(twin, axis, shape, mark.batch) for axis in mark.axes]
    return Mark(tuple(at or 0 for at in places), mark.batch)


def _unlike_any(data: Shape, mark: Mark, shape: Shape, size: int) -> Mark | None:
    """It grows if it has a whole number of elements for each of the data's leading rows."""
    if not mark.axes:
        return mark
    if shape:
        axis = shapes.likeliest(shape, mark.batch)
        return None if axis is None else Mark((axis,), mark.batch)
    rows = prod(data[: max(mark.axes[0] + 1, min(2, len(data) - 1))])
    return Mark((0,), mark.batch) if size % max(rows, 1) == 0 else None


def _is_laid_out_anew(twins: list[_Twin], size: int) -> bool:
    """A convolution on the CPU pads its data's channels to whole blocks, or unrolls its windows.
    Its other scratch is for each thread, whatever the batch."""
    unrolled = [prod(each.shape[1:]) for each in twins if not each.mark and len(each.shape) > 2]
    data = [each for each in twins if each.mark and len(each.shape) > 2]
    for shape, _, width in data:
        padded = [-(-shape[1] // block) * block for block in _CHANNEL_BLOCKS]
        if any(size == prod(shape) // shape[1] * n * width for n in (*padded, *unrolled)):
            return True
    return False
