"""How each allocation grows with the batch."""

import numpy as np

from memprof.inference import AllocationTable
from memprof.predict.axes.input_axis import InputAxisFinder
from memprof.predict.axes.internal import InternalAllocations
from memprof.predict.axes.rules import BatchTag
from memprof.predict.axes.views import Views
from memprof.predict.compiled import require_eager
from memprof.trace import NEVER, NONE, Category, Ints, Mask, pick
from memprof.trace.columns import group_ids, mask_of, scatter_max
from memprof.trace.shapes import BLOCK_UNIT, parse_shape, view_bytes

_TRANSIENT = (
    Category.INPUT,
    Category.ACTIVATION,
    Category.AUTOGRAD_DETAIL,
    Category.TEMPORARY,
    Category.UNKNOWN,
)


class BatchScaling:
    """Columns over the rows of a whole run's allocation table.

    Apart from its `fixed` bytes, a row's size is proportional to the batch size raised to its
    `power`. `is_guessed` marks the rows for which that is a guess.
    """

    def __init__(self, table: AllocationTable, requested: Ints, is_workspace: Mask) -> None:
        require_eager(table)
        self._table, rows, views = table, table.rows, Views(table.run_index)
        found = InputAxisFinder(table, views).find()
        self.shape, self.axis, self.size = found.shape, found.axis, found.shape[found.axis]
        self.samples, self.views, self.view_tags = found.samples, views, found.tags
        self.other_shapes = list(dict.fromkeys(views.shape[view] for view in found.others))
        internal = InternalAllocations(table, views, found.tags, requested)

        tags = {
            row: found.tags[view]
            for row, view in enumerate(views.whole.tolist())
            if view in found.tags
        } | internal.tags
        numbers: dict[BatchTag, int] = {}
        number = np.full(len(rows), NONE)
        number[list(tags)] = [numbers.setdefault(tag, len(numbers)) for tag in tags.values()]
        self._tags = list(numbers)
        has_no_axis = pick(np.array([not tag.axes for tag in numbers], bool), number, False)
        may_grow = table.labelled(*_TRANSIENT) & ~is_workspace & ~self._is_larger_than_seen(views)
        # Per-sample tensors add up with the batch only if they are kept, and temporaries are not.
        may_grow &= ~(has_no_axis & table.labelled(Category.TEMPORARY))
        self._number = self._with_unused_rows(np.where(may_grow, number, NONE), requested)
        self.power = pick(np.array([tag.power for tag in numbers], np.int64), self._number, 0)
        self.fixed = np.zeros(len(rows), np.int64)
        self.fixed[list(internal.fixed)] = list(internal.fixed.values())
        guessed = mask_of(np.array(internal.guessed, np.int64), len(rows))
        guessed[: len(views.whole)] |= np.isin(views.whole, list(found.guessed))
        self.is_guessed: Mask = (guessed | has_no_axis) & may_grow

    def _is_larger_than_seen(self, views: Views) -> Mask:
        """Returns a mask of the preexisting storages whose size differs from that of the tensor
        seen in them. Such a batch is a slice of a data set, or an expanded row, so the storage does
        not grow."""
        rows, uses = self._table.rows, views.uses
        seen = np.zeros(len(views.shape), np.int64)
        seen[views.of_use] = view_bytes(self._table.strings, uses.shape, uses.dtype)
        whole = pick(pick(seen, views.whole), np.where(rows.id < len(views.whole), rows.id, NONE))
        is_other = (2 * whole + BLOCK_UNIT <= rows.bytes) | (whole > rows.bytes)
        found: Mask = (rows.maker == NONE) & (whole >= 0) & is_other
        return found

    def _with_unused_rows(self, number: Ints, requested: Ints) -> Ints:
        """Gives rows that no operator used the tag of a row with the same shape or size. Such rows
        are left over from the step before the recording, or are the next step's batch."""
        table, rows = self._table, self._table.rows
        is_left = table.labelled(*_TRANSIENT) & (rows.last_user == NONE) & (number == NONE)
        is_left &= np.where(rows.maker == NONE, rows.end < NEVER, table.labelled(Category.INPUT))
        for keys in ((rows.shape, requested), (requested,)):
            group, first = group_ids(*keys)
            like = scatter_max(group, number, len(first))[group]
            number = np.where(is_left & (number == NONE) & (requested > BLOCK_UNIT), like, number)
            is_left &= rows.shape == NONE
        return number

    def shapes(self, scale: float) -> Ints:
        """Returns the text code of each row's shape at another batch size."""
        rows, strings = self._table.rows, self._table.strings
        growing = np.flatnonzero((self._number >= 0) & (rows.shape >= 0))
        group, first = group_ids(self._number[growing], rows.shape[growing])
        codes = []
        for row in growing[first].tolist():
            shape = list(parse_shape(strings.texts[rows.shape[row]]))
            for axis in self._tags[self._number[row]].axes:
                shape[axis : axis + 1] = [max(round(n * scale), 1) for n in shape[axis : axis + 1]]
            codes.append(strings.code(str(shape)))
        found = rows.shape.copy()
        found[growing] = np.array(codes, np.int64)[group]
        return found
