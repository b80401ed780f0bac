"""Tags the allocations that no forward operator took as an operand: gradients, and tensors that are
internal to an operator.

Nearly all are a copy, a cast or the gradient of one of their forward operator's own tensors, so
they are matched to those few by size.
"""

from collections import defaultdict
from math import prod
from typing import NamedTuple

import numpy as np

from memprof.graph.matching import ops_named
from memprof.graph.phases import BACKWARD
from memprof.inference import AllocationTable
from memprof.predict.axes import shapes
from memprof.predict.axes.rules import BatchTag
from memprof.predict.axes.shapes import Shape
from memprof.predict.axes.views import Views
from memprof.semantics.axes import OpKind
from memprof.semantics.operators import BATCHED_PRODUCT, CONVOLUTIONS, FORWARDS_GRADIENT
from memprof.trace import Category, Ints, Mask, RecordScope, pick
from memprof.trace.columns import join, mask_of
from memprof.trace.shapes import BLOCK_UNIT, MAX_ITEM_SIZE, element_counts, item_size, parse_shape

_WIDTHS = (1, 2, 4, 8)  # bytes of an element
_HALF = 2
_CHANNEL_BLOCKS = (4, 8, 16, 32)


class _OpTensor(NamedTuple):
    shape: Shape
    tag: BatchTag | None
    width: int


class InternalAllocations:
    def __init__(
        self, table: AllocationTable, views: Views, tags: dict[int, BatchTag], requested: Ints
    ) -> None:
        self._table, self._views, self._tags = table, views, tags
        self._width = table.strings.map(views.dtype, item_size, 0).tolist()
        self.tags: dict[int, BatchTag] = {}  # by allocation
        self.guessed: list[int] = []  # allocations that match none of their operator's tensors
        self.fixed: dict[int, int] = {}  # the bytes of a tagged allocation that do not grow

        rows, run = table.rows.take(np.arange(len(views.whole))), table.run_index
        forward = pick(run.autograd.forward, rows.maker)
        layer = np.where(pick(views.follows, rows.maker, True), rows.maker, forward)
        is_internal = (views.whole < 0) & (layer >= 0) & (rows.bytes > MAX_ITEM_SIZE)
        is_internal &= (
            ~self._weight_gradients()[: len(rows)] & ~_is_single_matrix_copy(table)[: len(rows)]
        )
        by_layer = defaultdict(list)
        for row in np.flatnonzero(is_internal)[np.argsort(rows.start[is_internal])].tolist():
            by_layer[int(layer[row])].append(row)
        self._size, self._is_inner = requested.tolist(), (layer == rows.maker).tolist()
        self._slack = np.where(run.lifetimes.on_cpu, 1, BLOCK_UNIT).tolist()
        self._own_width = table.strings.map(rows.dtype, item_size, 0).tolist()
        self._shape = table.strings.decode(rows.shape)
        self._is_scratch = run.lifetimes.is_scratch.tolist()
        convolves = pick(ops_named(table.trace, CONVOLUTIONS), layer, False)
        self._in_convolution = (convolves & run.lifetimes.is_scratch).tolist()
        self._on_cpu = run.lifetimes.on_cpu.tolist()
        for op, own in by_layer.items():
            self._infer_tags(op, own)

    def _op_tensors(self, op: int) -> tuple[list[_OpTensor], int]:
        """Returns the operator's operands and results, and the number of operands."""
        views = self._views
        link = views.link_of.get(op) or views.link_of.get(int(self._table.trace.ops.parent[op]))
        own = [*link.operands, *link.results] if link else []
        op_tensors = [_OpTensor(views.shape[v], self._tags.get(v), self._width[v]) for v in own]
        return op_tensors, len(link.operands) if link else 0

    def _infer_tags(self, op: int, rows: list[int]) -> None:
        op_tensors, given = self._op_tensors(op)
        main = next((each for each in op_tensors if each.tag), None)
        if main is None or main.tag is None:
            return
        link = self._views.link_of.get(op)
        recurs = link is not None and link.kind is OpKind.RECURRENT
        casts = self._weight_casts(op_tensors, given, rows)
        for row in rows:
            shape, size = parse_shape(self._shape[row] or "[]"), self._size[row]
            width = self._own_width[row] if prod(shape) * self._own_width[row] == size else 0
            cast = next((n for n in casts if self._fits(row, n * _HALF)), None)
            if cast and self._is_inner[row] and width in (0, _HALF):
                casts.remove(cast)
                continue
            # A recurrent layer allocates for each time step, and keeps no copies of its weights.
            is_data = recurs and not self._is_scratch[row]
            alike = [
                each
                for each in op_tensors
                if each.tag or not is_data
                if any(
                    self._fits(row, prod(each.shape) * w) for w in ([width] if width else _WIDTHS)
                )
            ]
            if alike:
                match = max(
                    alike, key=lambda t: (self._fits(row, prod(t.shape) * t.width), bool(t.tag))
                )
                tag = match.tag and _tag_from_match(match.shape, match.tag, shape)
            else:
                data = (main.tag.batch, 1) if recurs else main.shape
                own = BatchTag((0,), main.tag.batch) if recurs else main.tag
                tag = _guess_tag(data, own, shape if width else (), size)
                if self._on_cpu[row]:
                    if self._in_convolution[row] and not _is_repacked_input(op_tensors, size):
                        tag = None
                elif not width and (self._in_convolution[row] or not tag):
                    # A GPU kernel's workspace may have padding, and a copy of the weights.
                    self.fixed[row] = min(_largest_without_batch(op_tensors), size)
                    tag = BatchTag((0,), main.tag.batch)
                self.guessed += [] if width else [row]
            if tag:
                self.tags[row] = tag
            if width and not alike:
                op_tensors.append(_OpTensor(shape, tag, width))

    def _weight_casts(self, op_tensors: list[_OpTensor], given: int, rows: list[int]) -> list[int]:
        """Returns the element count of each weight that autocast copied in this operator. Autocast
        casts a weight unless the cast is cached, and then the input, which may have the same
        size."""
        if not any(each.width == _HALF for each in op_tensors[given:]):
            return []
        wide = [(prod(each.shape), each.tag) for each in op_tensors[:given] if each.width > _HALF]
        inputs = [elements for elements, tag in wide if tag]
        inner = [row for row in rows if self._is_inner[row]]
        return [
            elements
            for elements, tag in wide
            if not tag
            and sum(self._fits(row, elements * _HALF) for row in inner) > inputs.count(elements)
        ]

    def _fits(self, row: int, size: int) -> bool:
        return bool(0 <= self._size[row] - size < self._slack[row])

    def _weight_gradients(self) -> Mask:
        """Returns a mask of the gradients of weights, and of tensors computed from weights alone.
        They are recognised by the nodes that they flow into, since an activation may have the same
        size."""
        table, views = self._table, self._views
        rows, run, uses, ops = table.rows, table.run_index, table.trace.uses, table.trace.ops
        is_tagged = mask_of(np.array(list(self._tags), np.int64), len(views.shape))
        has_batch = mask_of(views.uses.op[is_tagged[views.of_use]], len(ops))
        has_batch |= mask_of(
            rows.maker[: len(views.whole)][pick(is_tagged, views.whole, False)], len(ops)
        )
        has_batch |= np.isin(
            np.arange(len(ops)),
            [link.op for link in views.links if any(view in self._tags for view in link.results)],
        )
        in_backward = pick(run.phases.of_op, rows.maker) == BACKWARD
        # Only a weight's AccumulateGrad counts: an input can be a leaf too.
        elements = element_counts(table.strings, uses.shape)
        sizes = np.unique(elements[table.labelled(Category.PARAMETER)[uses.allocation]])
        arriving = run.autograd.accumulates[uses.op] & np.isin(elements, sizes)
        # With a batch of one, a parameter that is added to the batch, such as a position embedding,
        # receives the batch's own gradient without a sum, so this rule would take too much.
        if all(tag.batch > 1 for tag in self._tags.values()):
            is_node = ops.record_scope == RecordScope.BACKWARD_FUNCTION
            arriving |= (is_node & ~pick(has_batch, run.autograd.forward, True))[uses.op]
        found: Mask = mask_of(uses.allocation[arriving], len(rows)) & in_backward
        found |= table.labelled(Category.GRADIENT)
        passes = ops_named(table.trace, FORWARDS_GRADIENT) & (run.phases.of_op == BACKWARD)
        while True:
            written = uses.op[(uses.writes > 0) & found[uses.allocation]]
            carriers = mask_of(np.append(rows.maker[found], written), len(passes)) & passes
            more = mask_of(uses.allocation[carriers[uses.op]], len(rows)) & in_backward & ~found
            if not more.any():
                return found
            found |= more


def _is_single_matrix_copy(table: AllocationTable) -> Mask:
    """Returns a mask of the scratch in which a batched matmul on the CPU copies one matrix at a
    time, when it cannot use their strides. That scratch does not grow with the batch."""
    rows, uses, lifetimes = table.rows, table.trace.uses, table.run_index.lifetimes
    multiplies = pick(ops_named(table.trace, BATCHED_PRODUCT), table.trace.allocations.op, False)
    own = np.flatnonzero(multiplies & lifetimes.on_cpu & lifetimes.is_scratch)
    at, use = join(rows.maker[own], uses.op)
    matrix = table.strings.map(uses.shape[use], lambda text: prod(parse_shape(text)[1:]), 0)
    size = matrix * table.strings.map(uses.dtype[use], item_size, 0)
    return mask_of(own[at[rows.bytes[own[at]] == size]], len(rows))


def _tag_from_match(match: Shape, tag: BatchTag, shape: Shape) -> BatchTag:
    if not shape or not tag.axes:
        return tag
    if sorted(match) == sorted(shape):
        places = [shapes.permuted(match, axis, shape) for axis in tag.axes]
    else:
        places = [shapes.reshaped(match, axis, shape, tag.batch) for axis in tag.axes]
    return BatchTag(tuple(at or 0 for at in places), tag.batch)


def _guess_tag(data: Shape, tag: BatchTag, shape: Shape, size: int) -> BatchTag | None:
    """Returns the tag of an allocation that matches none of its operator's tensors. It is assumed
    to grow if its size is a multiple of the product of the input's leading dimensions."""
    if not tag.axes:
        return tag
    if shape:
        axis = shapes.most_likely_axis(shape, tag.batch)
        return None if axis is None else BatchTag((axis,), tag.batch)
    rows = prod(data[: max(tag.axes[0] + 1, min(2, len(data) - 1))])
    return BatchTag((0,), tag.batch) if size % max(rows, 1) == 0 else None


def _largest_without_batch(op_tensors: list[_OpTensor]) -> int:
    return max((prod(each.shape) * each.width for each in op_tensors if not each.tag), default=0)


def _is_repacked_input(op_tensors: list[_OpTensor], size: int) -> bool:
    """Returns whether a CPU convolution's scratch is its data with the channels padded to whole
    blocks, or unfolded (im2col). Its other scratch is per thread, and does not grow with the
    batch."""
    unrolled = [prod(each.shape[1:]) for each in op_tensors if not each.tag and len(each.shape) > 2]
    data = [each for each in op_tensors if each.tag and len(each.shape) > 2]
    for shape, _, width in data:
        padded = [-(-shape[1] // block) * block for block in _CHANNEL_BLOCKS]
        if any(size == prod(shape) // shape[1] * n * width for n in (*padded, *unrolled)):
            return True
    return False
