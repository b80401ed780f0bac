"""How the batch passes through one operator: to its results, between its operands, and back."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from memprof.predict.axes import shapes
from memprof.predict.axes.shapes import Shape
from memprof.semantics.axes import VIEWING, Kind


class Mark(NamedTuple):
    """How a tensor grows with the batch. Without axes it comes of the batch in some other way:
    it is one sample of many, or its axis was lost."""

    axes: tuple[int, ...]  # two, where samples are compared with each other
    batch: int

    @property
    def power(self) -> int:
        return len(self.axes) or 1


Operands = tuple[tuple[Shape, Mark | None], ...]
_cached = lru_cache(maxsize=1 << 14)  # layers and steps repeat their shapes
# Only these can really be rid of the batch.
_MAY_END_IT = {Kind.REDUCES, Kind.MULTIPLIES, Kind.PAIRS, Kind.SELECTS, Kind.SLICES}
_KEEP_THE_AXIS = {Kind.SLICES, Kind.SPLITS, Kind.REPEATS, Kind.CONCATENATES}
_IN_LINE = {Kind.BROADCASTS, Kind.CONCATENATES, Kind.STACKS, Kind.ATTENDS, Kind.MULTIPLIES}


@_cached
def onward(kind: Kind, operands: Operands, result: Shape) -> Mark | None:
    """The mark of a result."""
    operands = operands[:1] if kind in VIEWING else operands
    given = [(at, shape, mark) for at, (shape, mark) in enumerate(operands) if mark]
    if not given or prod(result) < 1 or not result:
        return None
    given.sort(key=lambda each: -prod(each[1]))
    batch = given[0][2].batch
    found = [_carried(kind, len(operands) - at, shape, mark, result) for at, shape, mark in given]
    if _is_all_pairs(kind, [shape for _, shape, _ in given], found, result):
        rows = len(result) - 2
        return Mark(tuple(sorted({*found[0], *found[1]})) if rows else (0, 1), batch)
    if axes := next(filter(None, found), None):
        return Mark(axes, batch)
    if not any(mark.axes for _, _, mark in given):
        is_whole = kind in (Kind.STACKS, Kind.CONCATENATES) and len(given) >= batch
        axis = shapes.likeliest(result, batch) if is_whole else None
        return None if kind is Kind.BORROWS_TYPE else Mark(() if axis is None else (axis,), batch)
    return None if kind in _MAY_END_IT or kind is Kind.BORROWS_TYPE else Mark((), batch)


def _carried(kind: Kind, from_last: int, source: Shape, mark: Mark, result: Shape) -> Shape:
    places = (_axis(kind, from_last, source, axis, result, mark.batch) for axis in mark.axes)
    found = [at for at in places if at is not None]
    return tuple(found if kind is Kind.RESHAPES else dict.fromkeys(found))


def _axis(
    kind: Kind, from_last: int, source: Shape, axis: int, result: Shape, batch: int
) -> int | None:
    given = source, axis, result
    match kind:
        case Kind.RESHAPES:
            return shapes.reshaped(*given, batch)
        case Kind.PERMUTES:
            return shapes.permuted(*given)
        case Kind.REDUCES | Kind.SELECTS | Kind.UNBINDS:
            return shapes.reduced(*given)
        case Kind.STACKS:
            return shapes.stacked(*given)
        case Kind.MULTIPLIES if from_last <= 2:
            return shapes.multiplied(*given, is_left=from_last == 2)
        case Kind.BROADCASTS | Kind.EXPANDS | Kind.MULTIPLIES:
            return shapes.broadcast(*given)
        case Kind.BORROWS_TYPE:
            return shapes.from_the_left(*given)
        case Kind.FILTERS:
            return shapes.anywhere(*given) or 0
        case Kind.SLICES if result[axis : axis + 1] == (1,):
            return shapes.from_the_left(*given)
    if kind in _KEEP_THE_AXIS and len(result) == len(source):
        return axis
    return shapes.anywhere(*given)


def _is_all_pairs(kind: Kind, given: list[Shape], found: list[Shape], result: Shape) -> bool:
    """Each sample against each other one, as in a contrastive loss."""
    if len(given) < 2 or not (found[0] and found[1]):
        return False
    if kind in (Kind.PAIRS, Kind.LAYER):
        return len(given[0]) <= 2 and result == (given[0][0], given[1][0]) != given[0]
    if kind is Kind.MULTIPLIES:
        return {*found[0], *found[1]} == {len(result) - 2, len(result) - 1}
    return kind is Kind.BROADCASTS and found[0] != found[1] and prod(result) > prod(given[0])


@_cached
def beside(kind: Kind, operands: Operands) -> tuple[tuple[int, Mark], ...]:
    """Marks for the other operands. A mask or a first state is made from the batch's size alone,
    and shows its axis only where it meets the batch. An axis of one would broadcast anyway."""
    given = [(shape, mark) for shape, mark in operands if mark and mark.axes]
    if not given:
        return ()
    source, mark = max(given, key=lambda each: prod(each[0]))
    found = []
    for position, (shape, own) in enumerate(operands):
        places = (_facing(kind, source, axis, shape, position) for axis in mark.axes if not own)
        if axes := tuple(dict.fromkeys(at for at in places if at is not None and shape[at] > 1)):
            found.append((position, Mark(axes, mark.batch)))
    return tuple(found)


def _facing(kind: Kind, source: Shape, axis: int, other: Shape, position: int) -> int | None:
    if kind is Kind.FILLS_MASKED and position == 2 and other:
        return 0
    if kind is Kind.RECURS:
        at = len(other) - 2  # of a state, which a cell has without an axis for the layers
        return at if len(other) == len(source) >= 2 and other[at] == source[axis] else None
    if kind in (Kind.REDUCES, Kind.GATHERS):
        return shapes.from_the_left(source, axis, other)
    if kind not in _IN_LINE or (kind is Kind.MULTIPLIES and axis >= len(source) - 2):
        return None
    return shapes.from_the_right(source, axis, other)


@_cached
def back(kind: Kind, operands: Operands, result: Shape, mark: Mark) -> tuple[tuple[int, Mark], ...]:
    """Marks for the operands of a result that was found to have the batch."""
    found = []
    for position, (shape, own) in enumerate(operands[:1] if kind in VIEWING else operands):
        # A repeat that changes nothing is one for each sample, in a batch of one.
        is_for_each = kind is Kind.REPEATS and mark.batch == 1 and shape == result
        if own or not mark.axes or kind is Kind.BORROWS_TYPE or is_for_each:
            continue
        wanted, from_last = mark.axes[0], len(operands) - position
        if kind is Kind.RESHAPES:
            axes = [shapes.reshaped(result, wanted, shape, mark.batch)]
        else:
            alike = (at for at, size in enumerate(shape) if size == result[wanted])
            axes = [
                a for a in alike if _axis(kind, from_last, shape, a, result, mark.batch) == wanted
            ]
        if axes and axes[0] is not None:
            found.append((position, Mark((axes[0],), mark.batch)))
        elif kind is Kind.STACKS and len(operands) == result[wanted]:  # as a loader collates
            found.append((position, Mark((), mark.batch)))
    return tuple(found)


@_cached
def mixes(kind: Kind, operands: Operands) -> bool:
    """Whether the operator treats the marked axis as a sequence, which no batch is."""
    shape, mark = operands[0]
    if not mark or not mark.axes or len(shape) < 3:
        return False
    if kind is Kind.RECURS:
        return len(operands) > 1 and operands[1][0][1:2] != (shape[mark.axes[0]],)
    if kind is Kind.MULTIPLIES:  # scores, on their way to the values
        return mark.axes == (len(shape) - 2, len(shape) - 1)
    return kind is Kind.ATTENDS and mark.axes[0] == len(shape) - 2
