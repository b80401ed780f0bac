"""The tensors of forward passes as views, each an allocation with a shape, and the operators that
link them."""

from collections import defaultdict
from math import prod
from typing import NamedTuple

import numpy as np

from memprof.graph.run_index import RunIndex
from memprof.predict.axes import shapes
from memprof.predict.axes.shapes import Shape
from memprof.semantics.axes import VIEW_KINDS, OpKind, op_kind
from memprof.trace import NONE, Mask, pick
from memprof.trace.columns import group_ids, mask_of, scatter_min
from memprof.trace.shapes import parse_shape

_MAX_SOURCES = 12  # how many recent view operators on a storage may be a new view's source
_MAY_MULTIPLY_BATCH = (OpKind.RESHAPE, OpKind.REPEAT, OpKind.CAT)


class OpViews(NamedTuple):
    """One operator, with the views that are its operands and its results."""

    op: int
    kind: OpKind
    operands: list[int]
    results: list[int]


class Views:
    """The profiler records operands, but not results. An allocation's first use shows the shape
    that it was created with. Any later shape must be the result of an earlier view operator on that
    allocation."""

    def __init__(self, run: RunIndex) -> None:
        trace, nested = run.trace, run.nested
        self.follows: Mask = (
            run.phases.forward_or_other() | nested.recomputes | nested.creates_graph
        )
        self.uses = uses = trace.uses.take(self.follows[trace.uses.op] & (trace.uses.shape >= 0))
        self.of_use, first = group_ids(uses.allocation, uses.shape)
        self.allocation, self.dtype = uses.allocation[first], uses.dtype[first]
        self.shape: list[Shape] = list(map(parse_shape, run.strings.decode(uses.shape[first])))
        first_use = scatter_min(uses.allocation, np.arange(len(uses)), len(trace.allocations))
        self.whole = pick(self.of_use, first_use)  # each allocation's view as it was created

        ops, starts = np.unique(uses.op, return_index=True)
        bounds, views = np.append(starts, len(uses)).tolist(), self.of_use.tolist()
        names = run.strings.decode(trace.ops.name[ops])
        self.links = [
            OpViews(op, op_kind(name, stop - start), views[start:stop], [])
            for op, name, start, stop in zip(ops.tolist(), names, bounds, bounds[1:], strict=False)
        ]
        self.link_of = {link.op: link for link in self.links}
        # A custom operator's results are allocated by factory operators nested in it.
        maker = trace.allocations.op
        maker = np.where(mask_of(ops, len(trace.ops))[maker], maker, pick(trace.ops.parent, maker))
        for op, view in zip(maker.tolist(), self.whole.tolist(), strict=True):
            if view != NONE and op in self.link_of:
                self.link_of[op].results.append(view)
        self._add_views()

    def _add_views(self) -> None:
        allocation, known = self.allocation.tolist(), set(self.whole.tolist())
        viewers: defaultdict[int, dict[tuple[OpKind, int], OpViews]] = defaultdict(dict)
        for link in self.links:
            for view in link.operands:
                if view not in known:
                    known.add(view)
                    if source := self._source(list(viewers[allocation[view]].values()), view):
                        source.results.append(view)
            if link.kind in VIEW_KINDS:
                own, key = viewers[allocation[link.operands[0]]], (link.kind, link.operands[0])
                own.pop(key, None)
                own[key] = link
                if len(own) > _MAX_SOURCES:
                    del own[next(iter(own))]

    def length_before_repeats(self, view: int, axis: int) -> int:
        """Returns the length of an axis before it was repeated, concatenated or merged, as for
        beams, pairs or a video's frames. Concatenating single samples builds the batch, so that is
        not undone."""
        source = {result: link for link in self.links for result in link.results}
        size = self.shape[view][axis]
        while link := source.pop(view, None):
            earlier = self.shape[link.operands[0]]
            if link.kind not in _MAY_MULTIPLY_BATCH and earlier != self.shape[view]:
                break
            length = earlier[axis] if len(earlier) >= len(self.shape[view]) else 0
            if not length or size % length or (length == 1 and link.kind is not OpKind.REPEAT):
                break
            view, size = link.operands[0], length
        return size

    def _source(self, viewers: list[OpViews], view: int) -> OpViews | None:
        """Returns the latest view operator that could have produced this view's shape."""
        fitting = (
            link
            for link in reversed(viewers)
            if _could_produce(link.kind, self.shape[link.operands[0]], self.shape[view])
        )
        return next(fitting, viewers[-1] if viewers else None)


def _could_produce(kind: OpKind, source: Shape, view: Shape) -> bool:
    match kind:
        case OpKind.RESHAPE:
            return prod(source) == prod(view)
        case OpKind.PERMUTE:
            return sorted(source) == sorted(view)
        case OpKind.SLICE | OpKind.SPLIT:
            return len(source) == len(view) and sum(map(int.__ne__, source, view)) == 1
        case OpKind.SELECT | OpKind.UNBIND:
            return any(source[:at] + source[at + 1 :] == view for at in range(len(source)))
        case OpKind.EXPAND:
            return shapes.broadcasts(source, view)
    return True
